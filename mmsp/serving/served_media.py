"""Gives a server the files that its requests name, and their frames, without reading the same file again and again."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import av
import numpy as np

from mmsp_processors.conversation import MediaFile
from mmsp_processors.errors import RowError
from mmsp_processors.formats.locating import Locator
from mmsp_processors.media.animation import identify
from mmsp_processors.media.description import Media, Probe, probe
from mmsp_processors.media.pixels import decode_frame_pairs
from mmsp_processors.media.rules import FRAMES_PER_PAIR, VisionRules
from mmsp_processors.media.video import open_video

T = TypeVar("T")
_KEPT_BYTES = 2**31  # The frames of the latest videos stay in memory, up to this size.
_KEPT_HEADERS = 256
_UPLOAD_PREFIX = "mmsp-upload-"
# A file in one of these formats only names other files, which a request must not get to read that way.
_PLAYLISTS = {"concat", "dash", "hls", "imf", "image2", "rtsp", "sdp"}
_SELF_CONTAINED = ",".join(sorted(av.formats_available - _PLAYLISTS))


class RequestLocator(Locator):
    """Finds the media of one request by their URLs alone, and lets the server decide which it may read."""

    def __init__(self, fetch: Callable[[str], Path | bytes], scratch: Path) -> None:
        """`fetch` returns the path of a local file, or else the content. That is then written into `scratch`."""
        super().__init__(roots=[], folder=scratch, allow_urls=False)
        self._fetch = fetch
        self._scratch = scratch

    def __call__(self, value: Any) -> str:
        if not isinstance(value, str):
            raise RowError("one of its images or videos is not given by a URL")
        fetched = self._fetch(value)
        path = fetched if isinstance(fetched, Path) else self._store(fetched)
        if not path.is_file():
            raise RowError(f"the file {path} does not exist")
        return str(path)

    def video(self, value: Any) -> str:
        return self(value)

    def _store(self, content: bytes) -> Path:
        path = self._scratch / f"{_UPLOAD_PREFIX}{hashlib.sha256(content).hexdigest()}"
        path.write_bytes(content)
        return path


def _identity(path: str) -> Hashable:
    """Returns a value that is equal for the same content. An upload has its digest in its name."""
    name = os.path.basename(path)
    if name.startswith(_UPLOAD_PREFIX):
        return name
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def media_digest(media: Media) -> str:
    """Returns a digest that is equal only for media with the same pixels and times, wherever an upload was put."""
    sources = tuple(repr(_identity(path)) for path in media.sources)
    return replace(media, sources=sources).key


class _Latest(Generic[T]):
    """Keeps the latest values up to a total size. Threads that ask for the same one wait for the first of them."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: OrderedDict[Hashable, tuple[Future[T], int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, size: int, compute: Callable[[], T]) -> T:
        own: Future[T] = Future()
        with self._lock:
            future, _ = self._entries.setdefault(key, (own, size))
            self._entries.move_to_end(key)
            while len(self._entries) > 1 and sum(size for _, size in self._entries.values()) > self._most:
                self._entries.popitem(last=False)
        if future is own:
            try:
                own.set_result(compute())
            except BaseException as error:
                own.set_exception(error)
                with self._lock:
                    self._entries.pop(key, None)
        return future.result()


class ServedMedia:
    """Reads headers and decodes frames with training's own code. Any thread may use it."""

    def __init__(self, rules: VisionRules | None, threads: int) -> None:
        self._rules = rules
        self._threads = threads
        self._headers = _Latest[Probe](_KEPT_HEADERS)
        self._frames = _Latest[np.ndarray](_KEPT_BYTES)

    def read_headers(self, file: MediaFile) -> Probe:
        paths = file.source if isinstance(file.source, tuple) else (file.source,)
        key = (file.kind, *map(_identity, paths))
        return replace(self._headers.get(key, 1, lambda: _checked_probe(file)), file=file)

    def frames(self, media: Media) -> np.ndarray:
        """Returns uint8 [frames, height, width, 3] at the model's size. An image has its one frame twice."""
        rules = self._rules
        assert rules
        shape = (
            media.frame_pairs * FRAMES_PER_PAIR,
            media.rows * rules.token_side,
            media.columns * rules.token_side,
            3,
        )

        def decode() -> np.ndarray:
            frames = np.empty(shape, np.uint8)
            pairs = decode_frame_pairs(media, range(media.frame_pairs), rules, threads=self._threads)
            for place, pair in zip(np.split(frames, media.frame_pairs), pairs, strict=True):
                place[...] = pair.permute(0, 2, 3, 1).numpy()
            return frames

        return self._frames.get(media_digest(media), int(np.prod(shape)), decode)


def _checked_probe(file: MediaFile) -> Probe:
    if file.kind == "video" and isinstance(file.source, str) and identify(file.source) == "video":
        with open_video(file.source, format_whitelist=_SELF_CONTAINED):
            pass
    return probe(file)
