"""Reads a dataset from the Hugging Face Hub or from ModelScope, whole or as a stream."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from mmsp_processors.errors import DataError
from mmsp_processors.formats.arrow import table_rows


def prefers_modelscope() -> bool:
    return os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("true", "y", "1")


@dataclass(frozen=True)
class HubCopy:
    repository: str
    on_modelscope: bool
    subset: str | None
    folder: str | None
    split: str
    cache_dir: str | None
    streamed_rows: int | None  # If set, nothing is downloaded but this many rows from the start.

    @contextmanager
    def _explained(self) -> Iterator[None]:
        hub, extra = ("ModelScope", "hub,modelscope") if self.on_modelscope else ("the Hugging Face Hub", "hub")
        try:
            yield
        except Exception as error:  # They raise their own errors, those of their HTTP libraries, and Arrow's.
            advice = f' In a clone of mmsp, run: pip install ".[{extra}]"' * isinstance(error, ImportError)
            problem = f"Cannot load the dataset {self.repository} from {hub}: {str(error).rstrip('.')}."
            raise DataError(problem + advice) from None

    @cached_property
    def _loaded(self) -> Any:
        streams, options = bool(self.streamed_rows), {"data_dir": self.folder, "split": self.split}
        if self.cache_dir:
            options["cache_dir"] = os.path.expanduser(self.cache_dir)
        if not self.on_modelscope:
            from datasets import load_dataset

            return load_dataset(self.repository, self.subset, streaming=streams, **options)
        from modelscope import MsDataset

        loaded = MsDataset.load(self.repository, subset_name=self.subset, use_streaming=streams, **options)
        return loaded.to_hf_dataset() if isinstance(loaded, MsDataset) else loaded

    def stamp(self) -> str:
        """Changes with the content. That of a stream is not known without reading it."""
        with self._explained():
            return "streamed" if self.streamed_rows else self._loaded._fingerprint

    def rows(self) -> Iterator[Any]:
        with self._explained():
            # As Arrow, so that images and videos stay the bytes that they are stored as.
            # A stream is read in whole batches, so its last row must end one.
            tables = self._loaded.with_format("arrow").iter(math.gcd(self.streamed_rows or 0, 64))
            # The library's own `take` would open the next file.
            rows = (row for table in tables for row in table_rows(table, by_datasets=True))
            yield from islice(rows, self.streamed_rows or None)
