"""Turns a value of a media column (a path, a URL or raw bytes) into the path of a local file."""

import base64
import copy
import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import requests
from requests.adapters import HTTPAdapter, Retry

from mmsp_processors.atomic import written_atomically
from mmsp_processors.errors import RowError
from mmsp_processors.media.secrets import HIDDEN, without_url_secrets

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif")
MAX_DOWNLOAD_BYTES = 2**36
_DOWNLOAD_TIMEOUT_SECONDS = 60
_PUBLIC_URL = re.compile(rf".*{re.escape(HIDDEN)}.*#([0-9a-f]{{64}})")
# A server's Retry-After is ignored, since it could hold up preprocessing for hours.
_RETRY = Retry(2, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), respect_retry_after_header=False)


def places_of(name: str, roots: Sequence[Path]) -> list[str]:
    """Returns the absolute paths that a row's path may stand for, the likeliest first."""
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    # Lists made on Windows use backslashes, and macOS spells accents in two characters.
    plain = os.path.expanduser(name.replace("\\", "/"))
    spellings = dict.fromkeys([name, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)])
    return [os.path.abspath(os.path.join(root, spelling)) for root in roots for spelling in spellings]


def url_file_name(url: str) -> str:
    """Returns the name of a URL's download. A URL and its `public_url` give the same name."""
    if public := _PUBLIC_URL.fullmatch(url):
        return public[1]
    return hashlib.sha256(url.encode(errors="replace")).hexdigest()


def public_url(url: str) -> str:
    """Spells a URL for messages and records. If it has a login or a query, a digest of the whole stands for those."""
    if "://" not in url or _PUBLIC_URL.fullmatch(url):
        return url
    escaped = re.sub(r'[\s"<>]', lambda match: quote(match[0]), url.strip())
    hidden = without_url_secrets(escaped)
    return url if hidden == escaped else f"{hidden.partition('#')[0]}#{url_file_name(url)}"


def _cause(error: Exception, url: str) -> str:
    """Says why a download failed, without secrets.

    An HTTP library's message may quote any piece of the URL, or of the signed URL that it was redirected to.
    """
    if public_url(url) == url:
        return without_url_secrets(str(error))
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"{error.response.status_code} {error.response.reason}"
    return type(error).__name__


def _fetch(url: str) -> Iterator[bytes]:
    """Yields a URL's content in parts. It sends no request until the first part is asked for."""
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
            with session.get(url, stream=True, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
                response.raise_for_status()
                yield from response.iter_content(2**20)
    except (OSError, ValueError) as error:
        problem = f"the URL {public_url(url)} could not be downloaded (overwrite_cache tries again)"
        raise RowError(f"{problem}: {_cause(error, url)}") from None


class Locator:
    def __init__(self, roots: Sequence[Path], folder: Path, allow_urls: bool, downloads: Path | None = None) -> None:
        """A relative path is tried under each of `roots`. Bytes become files in `folder`, as do URLs by default."""
        self.roots = roots
        self._folder = folder
        self._allow_urls = allow_urls
        self._downloads = downloads or folder
        self._consulted: set[str] = set()
        self._extensions: Sequence[str] = ()
        self._is_searching = False

    def searching(self, folders: Sequence[str], extensions: Sequence[str]) -> "Locator":
        """Returns a locator that also tries these folders under each root, and these extensions for a video.

        What it consults counts as consulted by this one.
        """
        places = [place for root in self.roots for folder in (".", *folders) for place in places_of(folder, [root])]
        existing = [place for place in dict.fromkeys(places) if os.path.isdir(place)]
        # Watching a missing folder spares watching each file in it.
        self._consulted.update(set(places) - set(existing))
        locator = copy.copy(self)
        locator.roots = [Path(place) for place in existing]
        locator._extensions = [f".{extension.removeprefix('.')}" for extension in extensions]
        locator._is_searching = True
        return locator

    def take_consulted(self) -> set[str]:
        """Returns every path that was tried since the last call. A change to one of them outdates the store."""
        consulted = set(self._consulted)
        self._consulted.clear()
        return consulted

    def __call__(self, value: Any) -> str:
        """Returns the path of a local file with the content that a media column's value stands for."""
        if isinstance(value, bytes):
            return _save_once(self._folder / hashlib.sha256(value).hexdigest(), [value])
        if not isinstance(value, str) or not value or "\0" in value:
            shown = without_url_secrets(str(value))[:40]
            raise RowError(f"one of its images or videos is {shown!r}, which is not a path or a URL")
        if value.startswith("data:"):
            try:
                return self(base64.b64decode(value.partition(",")[2]))
            except ValueError:
                raise RowError("one of its data: URLs is not valid base64") from None
        if value.lower().startswith(("http://", "https://")):
            return self._download(value)
        return self._find(value)

    def video(self, value: Any) -> str | tuple[str, ...]:
        """Returns a video's file, or the pictures of a folder in the order of the numbers in their names."""
        is_path = isinstance(value, str) and value and not value.startswith("data:")
        path = _first_existing(places_of(value, self.roots)) if is_path else None
        if path and os.path.isdir(path):
            return self._frames_in(path)
        if is_path and self._extensions and "://" not in value:
            return self._with_any_extension(value)
        return self(value)

    def _with_any_extension(self, name: str) -> str:
        stem, extension = os.path.splitext(name)
        if extension not in self._extensions:
            stem = name
        for candidate in dict.fromkeys([name, *(stem + other for other in self._extensions)]):
            if path := self.existing(candidate):
                return path
        raise self._not_found(name, f" with any of the extensions {', '.join(self._extensions)}")

    def existing(self, name: str) -> str | None:
        """Returns the local file that a path stands for, or None."""
        for path in places_of(name, self.roots):
            self._consulted.add(path)
            if os.path.isfile(path):
                return path
        return None

    def _not_found(self, name: str, how: str = "") -> RowError:
        if os.path.isabs(name):
            return RowError(f"the file {name} does not exist{how}")
        folders = " or ".join(map(str, self.roots))
        return RowError(f"the file {name} is not in {folders}{how}; set media_dir to the folder that holds it")

    def _frames_in(self, folder: str) -> tuple[str, ...]:
        self._consulted.add(folder)
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            raise RowError(f"the folder {folder} cannot be read: {error.strerror}") from None
        frames = [name for name in names if not name.startswith(".") and name.lower().endswith(PICTURE_SUFFIXES)]
        if not frames:
            raise RowError(f"the folder {folder} holds no frames, which are files such as 1.jpg or 1.png")
        return tuple(self._find(os.path.join(folder, name)) for name in sorted(frames, key=_by_numbers))

    def _find(self, name: str) -> str:
        paths = places_of(name, self.roots)
        if public_url(name) != name and not any(os.path.isfile(path) for path in paths):
            # The paths that were tried would go into the store, with the URL's secrets in them.
            raise RowError(f"it names the URL {public_url(name)} but only http and https URLs can be downloaded")
        if path := self.existing(name):
            return path
        if other := _first_existing(paths):
            raise RowError(f"the file {other} is not a plain file")
        if self._is_searching:
            raise self._not_found(name)
        tried = dict.fromkeys(paths)
        if len(tried) == 1:
            raise RowError(f"the file {paths[0]} does not exist")
        raise RowError(f"the file {name} does not exist: mmsp tried {' and '.join(tried)}")

    def _download(self, url: str) -> str:
        if not self._allow_urls:
            raise RowError(f"it names the URL {public_url(url)}; set allow_urls: true to download URLs")
        self._downloads.mkdir(parents=True, exist_ok=True)
        return _save_once(self._downloads / url_file_name(url), _fetch(url))


def _first_existing(paths: Iterable[str]) -> str | None:
    return next((path for path in paths if os.path.exists(path)), None)


def _by_numbers(name: str) -> list[Any]:
    """Returns a key for sorting that puts 2.jpg before 10.jpg, and 1.25.jpg before 1.5.jpg."""
    parts: list[Any] = re.split(r"(\d+(?:\.\d+)?)", name)
    parts[1::2] = [float(number) for number in parts[1::2]]
    return parts


def _save_once(path: Path, parts: Iterable[bytes]) -> str:
    """Writes the parts into a file, and returns its path. An existing file stays, since a run may be reading it."""
    if path.exists():
        return str(path)
    with written_atomically(path) as temporary, temporary.open("wb") as file:
        for part in parts:
            if file.tell() + len(part) > MAX_DOWNLOAD_BYTES:
                raise RowError(f"one of its files is larger than {MAX_DOWNLOAD_BYTES:,} bytes")
            file.write(part)
    return str(path)
