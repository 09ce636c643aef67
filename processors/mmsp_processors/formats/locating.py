"""Turns a value of a media column (a path, a URL or raw bytes) into the path of a local file."""

import base64
import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import requests
from requests.adapters import HTTPAdapter, Retry

from mmsp_processors.errors import RowError

MAX_DOWNLOAD_BYTES = 2**36
_DOWNLOAD_TIMEOUT_SECONDS = 60
# A server's Retry-After is ignored, since it could hold up preprocessing for hours.
_RETRY = Retry(2, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), respect_retry_after_header=False)


def places_of(name: str, roots: Sequence[Path]) -> list[str]:
    """The absolute paths that a row's path may stand for, the likeliest first."""
    name = unquote(name[7:]) if name.startswith("file://") else name
    # Lists made on Windows use backslashes, and macOS spells accents in two characters.
    plain = os.path.expanduser(name.replace("\\", "/"))
    spellings = dict.fromkeys([name, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)])
    return [os.path.abspath(os.path.join(root, spelling)) for root in roots for spelling in spellings]


def url_file_name(url: str) -> str:
    return hashlib.sha256(url.encode(errors="replace")).hexdigest()


def _fetch(url: str) -> Iterator[bytes]:
    """Sends no request until the first part is asked for."""
    try:
        with requests.Session() as session:
            session.adapters.update(dict.fromkeys(session.adapters, HTTPAdapter(max_retries=_RETRY)))
            with session.get(url, stream=True, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
                response.raise_for_status()
                yield from response.iter_content(2**20)
    except (OSError, ValueError) as error:
        raise RowError(f"the URL {url} could not be downloaded: {error}") from None


class Locator:
    def __init__(self, roots: Sequence[Path], folder: Path, allow_urls: bool) -> None:
        """A relative path is tried under each of `roots`. Bytes and downloads become files in `folder`."""
        self.roots, self._folder, self._allow_urls = roots, folder, allow_urls
        self.consulted: set[str] = set()  # Every path that was tried. A change to one outdates the store.

    def __call__(self, value: Any) -> str:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            return self._keep(hashlib.sha256(value).hexdigest(), [value])
        if not isinstance(value, str) or not value or "\0" in value:
            raise RowError(f"one of its images or videos is {str(value)[:40]!r}, which is not a path or a URL")
        if value.startswith("data:"):
            try:
                return self(base64.b64decode(value.partition(",")[2]))
            except ValueError:
                raise RowError("one of its data: URLs is not valid base64") from None
        if value.lower().startswith(("http://", "https://")):
            return self._download(value)
        return self._find(value)

    def _find(self, name: str) -> str:
        paths = places_of(name, self.roots)
        for path in paths:
            self.consulted.add(path)
            if os.path.isfile(path):
                return path
        raise RowError(f"the file {paths[0]} {'is not a plain file' if os.path.exists(paths[0]) else 'does not exist'}")

    def _download(self, url: str) -> str:
        if not self._allow_urls:
            raise RowError(f"it names the URL {url}; set allow_urls: true to download URLs")
        return self._keep(url_file_name(url), _fetch(url))

    def _keep(self, name: str, parts: Iterable[bytes]) -> str:
        if (self._folder / name).exists():  # It is not replaced, since a run may be reading it.
            return str(self._folder / name)
        partial = self._folder / f"{name}.{os.getpid()}"
        try:
            with partial.open("wb") as file:
                for part in parts:
                    if file.tell() + len(part) > MAX_DOWNLOAD_BYTES:
                        raise RowError(f"one of its files is larger than {MAX_DOWNLOAD_BYTES:,} bytes")
                    file.write(part)
            return str(partial.replace(self._folder / name))
        finally:
            partial.unlink(missing_ok=True)
