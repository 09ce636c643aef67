"""The config's datasets as records."""

from itertools import islice
from pathlib import Path

from mmsp.config import Config
from mmsp.errors import UserError
from mmsp_models.source import Source
from mmsp_processors.catalogue import find_dataset
from mmsp_processors.encoder import Encoder, EncodingSettings
from mmsp_processors.errors import RowError
from mmsp_processors.media import MediaLimits
from mmsp_processors.readers import read_rows
from mmsp_processors.rows import parse_row
from mmsp_processors.stream import Record
from mmsp_processors.vision import VisionRules


def load_records(config: Config, source: Source, rules: VisionRules | None) -> list[Record]:
    limits = MediaLimits(**config.model_dump(include=set(MediaLimits.__annotations__)))
    settings = EncodingSettings(limits=limits, **config.model_dump(include=set(EncodingSettings.__annotations__)))
    datasets = [find_dataset(name, Path(config.dataset_dir)) for name in config.dataset]
    encoder = Encoder(source.tokenizer, rules, settings)
    media_dir = Path(config.media_dir or config.dataset_dir)
    records = []
    for dataset in datasets:
        for number, row in enumerate(islice(read_rows(Path(dataset.file_name)), config.max_samples)):
            try:
                conversation = parse_row(row, dataset, media_dir, rules is not None)
                records.append(Record(dataset.name, number, *encoder.encode(conversation)))
            except RowError as error:
                raise UserError(f"{dataset.name} row {number}: {error}.") from None
    if not records:
        raise UserError(f"The dataset {', '.join(config.dataset)} has no rows.")
    return records
