import json
from dataclasses import dataclass
from functools import cache

import pytest

from mmsp.data.encoding import vision_rules
from mmsp_models.weights.source import Source
from mmsp_processors.formats.catalogue import find_dataset
from mmsp_processors.samples.sample import NO_TARGET, make_sample
from mmsp_processors.store.recipe import Recipe
from mmsp_processors.store.report import Report
from mmsp_processors.store.tables import from_batch
from mmsp_processors.store.workers import build_chunks
from mmsp_processors.text.encoder import EncodingSettings


@dataclass
class Built:
    report: dict
    samples: list  # One for each stream.
    tokenizer: object
    records: list

    @property
    def texts(self):
        texts = [self.tokenizer.decode(sample.ids) for sample in self.samples]
        return [text.replace("<|im_start|>", "[").replace("<|im_end|>", "]") for text in texts]

    @property
    def supervised(self):
        return [self.tokenizer.decode(sample.targets[sample.targets != NO_TARGET]) for sample in self.samples]

    @property
    def media(self):
        return [media for record in self.records for media in record.media]

    @property
    def notices(self):
        return "\n".join(self.report["notices"])

    @property
    def reasons(self):
        return [entry["reason"] for entry in self.report["skipped"]]


@pytest.fixture(scope="session")
def sources(tiny):
    return cache(lambda family: Source(str(tiny(family))))


@pytest.fixture
def build(sources, media, tmp_path):
    """`build(rows or a dataset's name, entry, **settings)`. Without an entry the rows are a bare file."""

    def run(rows, entry=None, family="qwen2_5_vl", tokenizer=None, workers=1, **settings):
        name = rows if isinstance(rows, str) else "rows.json"
        if not isinstance(rows, str):
            (tmp_path / name).write_text(json.dumps(rows))
        if entry is not None:
            (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": name} | entry}))
        dataset, source = find_dataset(name if entry is None else "rows", tmp_path), sources(family)
        rules, tokenizer = vision_rules(source), tokenizer or source.tokenizer
        recipe = Recipe((dataset,), tokenizer, rules, EncodingSettings(**settings), media)
        report, records = Report(), []
        for chunk in build_chunks(recipe, tmp_path, workers):
            report.add(chunk.report)
            records += [from_batch(chunk.batch, row, tmp_path) for row in range(len(chunk.batch))]
        samples = [make_sample(stream, 0, rules) for record in records for stream in record.streams]
        return Built(report.as_json(), samples, tokenizer, records)

    return run
