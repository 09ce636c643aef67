"""Takes passwords, tokens and signatures out of text that is shown or stored."""

import os
import re
from typing import Any

HIDDEN = "***"
# Each pattern's first group stays. A URL that was taken for a path has only one slash after its scheme.
# A password may hold an unescaped @ or /. The user's name goes too, since some servers take a token in its place.
_LOGIN = re.compile(r"(\w://?)(?:[^\s/:@\[]{0,256}:(?!\d*/)\S{0,512}|[^\s/]{1,512})@")
# Any parameter of a query may be a signature. HTTP libraries quote a URL without its host, after "url: ".
_QUERY = re.compile(r"((?:\w:/|url: /)[^\s?\"<>]{0,2048}\?)[^\s\"<>#]*[^\s\"<>#'.,:;)\]}]")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SECRET_NAME = re.compile(r"(?:^|_)(?:token|(?:api|access|secret)_?key|secret|password|passwd|webhook_url)$", re.I)
_SHORTEST_SECRET = 8  # Anything shorter would also match ordinary words and numbers.


def is_secret_name(name: str) -> bool:
    """Whether a key or an environment variable of that name holds a secret."""
    return bool(_SECRET_NAME.search(name))


def without_url_secrets(text: str) -> str:
    """Hides the login and the query of each URL in the text."""
    text = _LOGIN.sub(rf"\1{HIDDEN}@", text)
    return _QUERY.sub(rf"\1{HIDDEN}", text)


def without_secrets(text: str) -> str:
    """Hides the secrets in URLs, and the tokens and passwords that the environment holds."""
    for name, value in list(os.environ.items()):
        secret = value.strip()
        if len(secret) >= _SHORTEST_SECRET and is_secret_name(name):
            text = text.replace(secret, HIDDEN)
    return without_url_secrets(_HUB_TOKEN.sub(HIDDEN, text))


def without_nested_secrets(value: Any) -> Any:
    """Copies a JSON value, and hides the secrets in the URLs that it holds."""
    if isinstance(value, str):
        return without_url_secrets(value)
    if isinstance(value, dict):
        return {without_nested_secrets(key): without_nested_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nested_secrets(item) for item in value]
    return value
