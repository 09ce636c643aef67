"""Turns a server's requests into prompts, with the settings in the model's folder. It does not import vLLM."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsp.config import load_config
from mmsp.config.effects import INPUT_SETTINGS
from mmsp.config.keys import DataKeys, MediaKeys
from mmsp.data.encoding import encoding_settings, vision_rules
from mmsp.errors import UserError
from mmsp.serving.served_media import RequestLocator, ServedMedia, media_digest
from mmsp_models.weights.source import Source, read_settings
from mmsp_processors.media.description import Media
from mmsp_processors.media.rules import FRAMES_PER_PAIR
from mmsp_processors.prompting import PlacedMedia, Prompter, placed_media

_SETTINGS_FILE = "mmsp_settings.json"
_MOST_DECODING_THREADS = 8


class ServedItem(NamedTuple):
    """An image or a video of a prompt."""

    kind: str
    frames: np.ndarray  # uint8 [frames, height, width, 3], at the model's size.
    metadata: dict[str, Any]  # From this, a stock processor works out the frames' times as training has them.
    digest: str
    has_times: bool  # Whether each frame pair stands alone, after its time as text.
    start: int  # Its first token.
    is_media: np.ndarray  # For each of its tokens, whether that is one of the picture's, and not a time's.


class ServedPrompt(NamedTuple):
    ids: list[int]
    items: list[ServedItem]


def recorded_settings(folder: Path) -> dict[str, Any]:
    """Returns the settings of the prompts that a model was trained with. They are empty if it has no record."""
    settings = read_settings(folder / _SETTINGS_FILE).get("settings", {})
    return {key: settings[key] for key in INPUT_SETTINGS if key in settings}


class ServedModel:
    def __init__(self, source: Source, overrides: Mapping[str, Any]) -> None:
        """`overrides` are values of mmsp's keys, which take the place of the folder's."""
        settings = recorded_settings(source.folder) | dict(overrides)
        if missing := [key for key in ("cutoff_len", "enable_thinking") if key not in settings]:
            raise UserError(f"{source.name} does not record its {missing[0]}. Start it with: mmsp serve {source.name}")
        config = load_config(**settings)
        rules = vision_rules(source)
        self._media = ServedMedia(rules, min(_MOST_DECODING_THREADS, os.cpu_count() or 1))
        encoding = encoding_settings(config.part(DataKeys), config.part(MediaKeys), "question")
        self._prompter = Prompter(source.tokenizer, rules, encoding, self._media.read_headers)

    def prompt(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None,
        thinks: bool | None,
        fetch: Callable[[str], Path | bytes],
    ) -> ServedPrompt:
        """`fetch` turns a URL into a local path or into its content. A bad request raises a `RowError`."""
        with tempfile.TemporaryDirectory() as scratch:
            sample = self._prompter.prompt(messages, tools, RequestLocator(fetch, Path(scratch)), thinks)
            return ServedPrompt(
                sample.ids.tolist(), [self._item(placed, sample.ids) for placed in placed_media(sample)]
            )

    def _item(self, placed: PlacedMedia, ids: np.ndarray) -> ServedItem:
        media, start, stop = placed
        rules = self._prompter.rules
        assert rules
        return ServedItem(
            kind=media.kind,
            frames=self._media.frames(media),
            metadata=self._metadata(media),
            digest=media_digest(media),
            has_times=rules.timestamps and media.kind == "video",
            start=start,
            is_media=ids[start:stop] == ids[start],
        )

    def _metadata(self, media: Media) -> dict[str, Any]:
        """Describes the chosen frames as a video that has no others. The prompt already holds their times as text."""
        count = len(media.frames)
        if not count:
            return {}
        return {
            "total_num_frames": count,
            "frames_indices": list(range(count)),
            "fps": FRAMES_PER_PAIR / media.seconds_per_unit,
            "duration": media.seconds_per_unit * media.frame_pairs,
            "do_sample_frames": False,
        }
