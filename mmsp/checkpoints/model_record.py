"""Reads `mmsp_settings.json`, in which a trained model records what decides its input and its output."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

from mmsp.checkpoints.migrations import model_record_of
from mmsp.checkpoints.model_files.budget import Budget
from mmsp.checkpoints.output_dir import read_run
from mmsp.config.effects import MODEL_SETTINGS
from mmsp.config.keys import DataKeys, MediaKeys, MethodKeys, ModelKeys
from mmsp.errors import UserError
from mmsp_models.weights.source import read_settings

MODEL_FILE = "mmsp_settings.json"
FORMAT_VERSION = 1


class _Settings(ModelKeys, MethodKeys, DataKeys, MediaKeys):
    """Checks recorded values as a config's are checked."""


class Base(BaseModel):
    """The model that an adapter or a checkpoint sits on."""

    name: str
    revision: str | None = None
    adapters: list[str] = []  # They were merged into it first.
    digests: dict[str, str] = {}  # They cover the model with those adapters and any new tokens.


class HeldOut(BaseModel):
    """A dataset that one run trained on, and the rows of it that the run held out."""

    name: str  # The digest of its name, which may be a private path.
    rows: list[int]
    # The dataset is also recognised by these digests, each of which is None if its content was not at hand.
    digest: str | None = None  # The held-out rows.
    opening: str | None = None  # The first rows.
    samples: str | None = None  # The preprocessed samples.


class ModelRecord(BaseModel):
    version: int = FORMAT_VERSION
    settings: dict[str, Any] = {}  # The values of the keys in `MODEL_SETTINGS`.
    thinking_from_data: bool = False  # Whether `enable_thinking` was `auto`, so that the data chose its value.
    has_tools: bool = False  # Whether any training row had tools.
    budget: Budget | None = None
    base: Base | None = None  # A whole model has none.
    includes: list[str] = []  # The digests of the adapters that went into these weights.
    held_out: list[HeldOut] = []  # Each run that these weights went through has an entry for each dataset.

    @field_validator("settings")
    @classmethod
    def _typed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        known = {key: value for key, value in settings.items() if key in MODEL_SETTINGS}
        return _Settings(**known).model_dump(include=set(known))


def read_record(folder: Path) -> ModelRecord | None:
    """Returns None unless the folder has this record or that of a run, which is all that a sharded checkpoint has."""
    values = read_settings(folder / MODEL_FILE)
    if not values:
        run = read_run(folder)
        if not run:
            return None
        values = model_record_of(run)
    try:
        record = ModelRecord.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise UserError(f"{folder / MODEL_FILE} is damaged: {field}: {first['msg']}. Copy it again.") from None
    if record.version > FORMAT_VERSION:
        raise UserError(f"{folder / MODEL_FILE} has format version {record.version}. Upgrade mmsp.")
    return record
