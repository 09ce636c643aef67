"""The reference model's sums, which are computed once and stored with the run."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from mmsp.errors import writing
from mmsp_processors.samples.stream import Record

REFERENCE_FILE = "reference_sums.npz"
FORMAT_VERSION = 1


class ReferenceSums:
    """Keyed by a stream's content, so they hold whatever the order, the split or the world size."""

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
            self._sums.update(zip((stream.key for stream in record.streams), values, strict=True))

    def save(self, folder: Path) -> None:
        keys = np.frombuffer(b"".join(self._sums), dtype=np.uint8).reshape(-1, 16)
        partial = folder / f"{REFERENCE_FILE}.partial"
        with writing(folder / REFERENCE_FILE), partial.open("wb") as file:
            np.savez(file, version=FORMAT_VERSION, identity=self._identity, keys=keys, sums=list(self._sums.values()))
        partial.replace(folder / REFERENCE_FILE)

    def load(self, folder: Path) -> None:
        """Takes what a readable file of the same model holds. Anything else is simply computed again."""
        try:
            with np.load(folder / REFERENCE_FILE) as stored:
                if stored["version"] == FORMAT_VERSION and stored["identity"] == self._identity:
                    self._sums.update(zip(map(bytes, stored["keys"]), stored["sums"].tolist(), strict=True))
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            pass
