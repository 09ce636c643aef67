"""The config's datasets as rows to train and to evaluate on."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from mmsp.config import Config
from mmsp.errors import UserError
from mmsp_models.source import Source
from mmsp_processors.catalogue import find_dataset
from mmsp_processors.conversation import RowKind
from mmsp_processors.encoder import Encoder, EncodingSettings
from mmsp_processors.errors import RowError
from mmsp_processors.media import MediaLimits
from mmsp_processors.readers import read_rows
from mmsp_processors.rows import RowParser
from mmsp_processors.stream import Record
from mmsp_processors.vision import VisionRules


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection of records."""

    records: Sequence[Record]
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: int) -> Record:
        return self.records[self.numbers[row]]

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each row's streams together, before any are shared."""
        return np.array([sum(map(len, self.records[number].streams)) for number in self.numbers])

    @property
    def openings(self) -> list[str]:
        return [self.records[number].opening for number in self.numbers]


def load_rows(config: Config, source: Source, rules: VisionRules | None, kind: RowKind) -> tuple[Rows, Rows]:
    limits = MediaLimits(**config.model_dump(include=set(MediaLimits.__annotations__)))
    keys = config.model_dump(include=set(EncodingSettings.__annotations__))
    encoder = Encoder(
        source.tokenizer, rules, EncodingSettings(kind, limits=limits, split_documents=config.packs, **keys)
    )
    media_dir = Path(config.media_dir or config.dataset_dir)
    parser = RowParser(kind, lambda value: os.path.abspath(media_dir / str(value)), rules is not None)
    records: list[Record] = []
    for dataset in [
        find_dataset(name, Path(config.dataset_dir)) for name in dict.fromkeys(config.dataset + config.eval_dataset)
    ]:
        for number, row in enumerate(islice(read_rows(Path(dataset.file_name)), config.max_samples)):
            try:
                records += encoder.encode(parser.parse(row, dataset), dataset.name, number)
            except RowError as error:
                raise UserError(f"{dataset.name} row {number}: {error}.") from None
    training, evaluation = (
        np.array([n for name in names for n, record in enumerate(records) if record.dataset == name], dtype=np.int64)
        for names in (config.dataset, config.eval_dataset)
    )
    if config.val_size:
        training, evaluation = _hold_out(training, config.val_size, config.seed)
    if config.do_train and not len(training):
        raise UserError(f"The dataset {', '.join(config.dataset)} leaves no rows to train on.")
    return Rows(records, training), Rows(records, evaluation)


def _hold_out(numbers: np.ndarray, size: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A record that is listed several times is on one side only."""
    distinct = np.unique(numbers)
    count = int(size) if size >= 1 else math.ceil(size * len(distinct))
    held = np.sort(np.random.RandomState(seed).permutation(distinct)[:count])
    return numbers[~np.isin(numbers, held)], held
