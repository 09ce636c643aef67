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

_BATCH_ROWS = 64


def prefers_modelscope() -> bool:
    return os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("true", "y", "1")


@dataclass(frozen=True)
class HubCopy:
    """A dataset on a hub, which is loaded when it is first needed."""

    repository: str
    on_modelscope: bool
    subset: str | None
    folder: str | None
    split: str
    cache_dir: str | None
    streamed_rows: int | None  # If set, nothing is downloaded but this many rows from the start.

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hubs raise their own errors, those of their HTTP libraries, and Arrow's.
            hub = "ModelScope" if self.on_modelscope else "the Hugging Face Hub"
            message = f"Cannot load the dataset {self.repository} from {hub}: {str(error).rstrip('.')}."
            if isinstance(error, ImportError):
                extras = "hub,modelscope" if self.on_modelscope else "hub"
                message += f' In a clone of mmsp, run: pip install ".[{extras}]"'
            raise DataError(message) from None

    @cached_property
    def _loaded(self) -> Any:
        is_streamed = bool(self.streamed_rows)
        options = {"data_dir": self.folder, "split": self.split}
        if self.cache_dir:
            options["cache_dir"] = os.path.expanduser(self.cache_dir)
        if not self.on_modelscope:
            from datasets import load_dataset

            return load_dataset(self.repository, self.subset, streaming=is_streamed, **options)
        from modelscope import MsDataset

        loaded = MsDataset.load(self.repository, subset_name=self.subset, use_streaming=is_streamed, **options)
        return loaded.to_hf_dataset() if isinstance(loaded, MsDataset) else loaded

    def stamp(self) -> str:
        """Returns a value that changes with the content. A stream's content is not known without reading it."""
        with self._explained():
            return "streamed" if self.streamed_rows else self._loaded._fingerprint

    def rows(self) -> Iterator[Any]:
        from mmsp_processors.formats.arrow import table_rows  # A server reads single rows without pyarrow.

        # A stream is read in whole batches, so its last row must end one.
        batch_rows = math.gcd(self.streamed_rows or 0, _BATCH_ROWS)
        with self._explained():
            # In Arrow's format, images and videos stay the bytes that they are stored as.
            tables = self._loaded.with_format("arrow").iter(batch_rows)
            rows = (row for table in tables for row in table_rows(table, by_datasets=True))
            # The library's own `take` would open the next file.
            yield from islice(rows, self.streamed_rows or None)
