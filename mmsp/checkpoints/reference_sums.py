"""The reference model's sums, which are computed once and stored with the run."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from mmsp.checkpoints.output_dir import REFERENCE_FILE
from mmsp.files import replacing
from mmsp_processors.samples.stream import Record

FORMAT_VERSION = 1
_KEY_BYTES = 16


class ReferenceSums:
    """Each sum is stored under its stream's content, so it holds whatever the order, the split or the world size."""

    def __init__(self, identity: str) -> None:
        """`identity` names the model, the precision and the media."""
        self._identity = identity
        self._sums: dict[bytes, float] = {}

    def has(self, record: Record) -> bool:
        return all(stream.key in self._sums for stream in record.streams)

    def of(self, records: Sequence[Record]) -> torch.Tensor:
        keys = [[stream.key for stream in record.streams] for record in records]
        return torch.tensor([[self._sums[key] for key in row] for row in keys])

    def add(self, records: Sequence[Record], sums: torch.Tensor) -> None:
        for record, values in zip(records, sums.tolist(), strict=True):
            for stream, value in zip(record.streams, values, strict=True):
                self._sums[stream.key] = value

    def save(self, folder: Path) -> None:
        keys = np.frombuffer(b"".join(self._sums), dtype=np.uint8).reshape(-1, _KEY_BYTES)
        with replacing(folder / REFERENCE_FILE) as partial, partial.open("wb") as file:
            np.savez(file, version=FORMAT_VERSION, identity=self._identity, keys=keys, sums=list(self._sums.values()))

    def load(self, folder: Path) -> None:
        """Takes what a readable file of the same model holds. Anything else is simply computed again."""
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(folder / REFERENCE_FILE) as stored:
            if stored["version"] == FORMAT_VERSION and stored["identity"] == self._identity:
                keys = [bytes(key) for key in stored["keys"]]
                self._sums.update(zip(keys, stored["sums"].tolist(), strict=True))
