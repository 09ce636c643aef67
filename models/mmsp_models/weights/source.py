"""A pretrained model, by its folder or its name on the Hub: its config, its tokenizer and its tensors."""

import copy
import hashlib
import json
import math
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import rename_source_key

from mmsp_models.errors import ModelError
from mmsp_models.families import FAMILIES, Family
from mmsp_models.families.text import windowed_layers
from mmsp_models.weights.digests import digest_files
from mmsp_models.weights.hub import fetch
from mmsp_models.weights.stored import AnyStored, Stored, stack_experts, stored_shapes

SAFETENSORS, PICKLED = Path("model.safetensors"), Path("pytorch_model.bin")  # Each, if it is a model's only file.
# Keys of config.json that say how it was saved, and nothing of what the model computes.
_INCIDENTAL = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "mmsp_run.json",
    "mmsp_settings.json",
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
]


def read_settings(path: Path) -> dict[str, Any]:
    """One of the JSON files of a model or an adapter. Empty if there is no such file."""
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Copy or download it again.") from None
    if not isinstance(settings, dict):
        raise ModelError(f"{path} holds no JSON object. Copy or download it again.")
    return settings


class RopeScaling(NamedTuple):
    kind: str
    length: int  # The tokens that the model must reach.


class Window(NamedTuple):
    """A sliding window that the user imposes. What is None stays as the model has it."""

    size: int | None
    first_layer: int | None


class Quantisation(NamedTuple):
    """How the decoder's frozen weights are held in 4 bits."""

    kind: str  # bitsandbytes' nf4 or fp4.
    is_double: bool  # Whether the blocks' scales are quantised too.


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None
    cache_dir: str | None = None
    scaling: RopeScaling | None = None
    window: Window | None = None
    quantisation: Quantisation | None = None

    def _fetch(self, patterns: list[str]) -> Path:
        return fetch(self.name, patterns, self.revision, self.cache_dir)

    @cached_property
    def folder(self) -> Path:
        """Holds everything but the weights, which are fetched only when they are read."""
        return self._fetch(SMALL_FILES)

    @cached_property
    def config(self) -> Any:
        """With the rope scaling, by LLaMA-Factory's rule: a whole factor, and none if the length is within reach."""
        config = copy.deepcopy(self.own_config)
        text = config.get_text_config()
        rope = text.rope_parameters
        native = rope.get("original_max_position_embeddings") or text.max_position_embeddings
        if rope["rope_type"] == "linear":
            native = round(native / rope["factor"])
        if self.scaling and self.scaling.length > native:
            if rope["rope_type"] not in ("default", self.scaling.kind):
                own = rope["rope_type"]
                raise ModelError(f"rope_scaling is {self.scaling.kind}, and {self.name} has {own} already.")
            factor = max(rope.get("factor") or 1, math.ceil(self.scaling.length / native))
            rope |= {"rope_type": self.scaling.kind, "factor": float(factor)}
            rope |= {"original_max_position_embeddings": native} if self.scaling.kind == "yarn" else {}
            rope.pop("type", None)
            text.max_position_embeddings = int(native * factor)
        text.update(self.window_keys)
        return config

    @cached_property
    def window_keys(self) -> dict[str, Any]:
        """Those of the text config that impose `window`."""
        if not self.window:
            return {}
        text, (size, first) = self.own_config.get_text_config(), self.window
        layers, windowed = text.num_hidden_layers, windowed_layers(text)
        if not hasattr(type(text), "use_sliding_window"):
            raise ModelError(
                f"{self.name} is a {self.own_config.model_type} model, whose config cannot express a sliding window, "
                "so nothing could serve it with one. Remove sliding_window and max_window_layers."
            )
        if not (size or windowed):
            raise ModelError(f"max_window_layers needs sliding_window, since {self.name} has no window of its own.")
        keys = {"use_sliding_window": True, "sliding_window": size or text.sliding_window}
        if not hasattr(type(text), "max_window_layers"):
            if first:
                raise ModelError(f"{self.name} can have a window only in all its layers. Remove max_window_layers.")
            return keys | {"max_window_layers": 0}  # Servers read it all the same.
        if first is None and windowed:
            return keys
        if (first := first or 0) >= layers:
            raise ModelError(f"max_window_layers {first} leaves none of the {layers} layers of {self.name} a window.")
        kinds = ["full_attention"] * first + ["sliding_attention"] * (layers - first)
        return keys | {"max_window_layers": first, "layer_types": kinds}

    @property
    def is_scaled(self) -> bool:
        return self.config.get_text_config().rope_parameters != self.own_config.get_text_config().rope_parameters

    @property
    def has_other_config(self) -> bool:
        """Than the one that `name` loads."""
        return self.is_scaled or bool(self.window)

    @cached_property
    def own_config(self) -> Any:
        if not (stated := read_settings(path := self.folder / "config.json")):
            raise ModelError(f"Cannot read {path}: it is missing or empty.")
        if stated.get("model_type") not in FAMILIES:
            known = ", ".join(FAMILIES)
            raise ModelError(f"{self.name} is a {stated.get('model_type')} model, and mmsp trains only {known}.")
        if stated.get("quantization_config"):
            raise ModelError(
                f"{self.name} is quantised, and mmsp needs 16-bit weights. Use those, with quantization_bit: 4."
            )
        config = AutoConfig.from_pretrained(self.folder)
        text = config.get_text_config()
        if "sliding_attention" in (getattr(text, "layer_types", None) or ()) and not windowed_layers(text):
            raise ModelError(f"{path} lists sliding_attention in layer_types, but turns on no sliding_window.")
        if (scaling := text.rope_parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise ModelError(f"{self.name} uses {scaling} rope scaling, which cannot be sharded exactly. Use yarn.")
        return config

    @property
    def family(self) -> type[Family]:
        return FAMILIES[self.own_config.model_type]

    @cached_property
    def tokenizer(self) -> Any:
        if any((self.folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            try:
                return AutoTokenizer.from_pretrained(self.folder, config=self.config, trust_remote_code=False)
            except Exception as error:  # The tokenizers library raises plain ones.
                problem = f"The tokenizer of {self.name} cannot be loaded: {str(error).strip().splitlines()[0]}"
        else:
            problem = f"{self.folder} holds no tokenizer files that transformers reads."
        if "auto_map" in read_settings(self.folder / "tokenizer_config.json"):
            problem = (
                f"The tokenizer of {self.name} needs the checkpoint's own Python code (auto_map in "
                "tokenizer_config.json), and mmsp runs no remote code. In a local copy of the model, remove auto_map, "
                "set tokenizer_class to TokenizersBackend, and add a tokenizer.json. For a tiktoken vocabulary, "
                "transformers.integrations.tiktoken.convert_tiktoken_to_fast writes one."
            )
        raise ModelError(problem)

    @property
    def experts(self) -> int:
        """The routed ones of a layer."""
        return self.family.count_experts(self.config.get_text_config())

    @cached_property
    def _weight_files(self) -> list[Path]:
        for single in (SAFETENSORS, PICKLED):
            index = f"{single}.index.json"
            folder = self._fetch(["config.json", str(single), index])
            if (folder / single).is_file():
                return [folder / single]
            if listed := read_settings(folder / index).get("weight_map"):
                shards = sorted(set(listed.values()))
                folder = self._fetch(["config.json", *shards])
                return [folder / name for name in shards]
        return [folder / SAFETENSORS]

    @cached_property
    def tensors(self) -> dict[str, AnyStored]:
        """By each tensor's name in the loaded model, which may not be its name in the file."""
        tensors = {}
        for file in self._weight_files:
            try:
                for name, shape in stored_shapes(file).items():
                    tensors[self.loaded_name(name)] = Stored(file, name, shape)
            except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
                raise ModelError(f"Cannot read the weights {file}: {error}") from None
        return stack_experts(tensors, self.config.get_text_config().hidden_size, self.name)

    @property
    def files(self) -> list[Path]:
        """Those of the weights, once they are known to be readable."""
        return self._weight_files if self.tensors else []

    @cached_property
    def _renamings(self) -> list[Any]:
        return get_checkpoint_conversion_mapping(self.family.conversions) or []

    def loaded_name(self, name: str) -> str:
        return rename_source_key(name, self._renamings, [])[0]

    def stored_as(self, name: str) -> str:
        """A tied head is stored as the embedding."""
        if name == "lm_head.weight" and name not in self.tensors and self.config.tie_word_embeddings:
            return self.embedding
        return name

    @property
    def embedding(self) -> str:
        return next(name for name in self.tensors if name.endswith("embed_tokens.weight"))

    def stored(self, name: str) -> AnyStored:
        if name not in self.tensors:
            raise ModelError(f"The weights of {self.name} lack the tensor {name}.")
        return self.tensors[name]

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        return self.stored(name).read(rows)

    @cached_property
    def weights_digest(self) -> str:
        return digest_files(self.files)

    def config_digest(self) -> str:
        def essential(values: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if key not in _INCIDENTAL}

        stated = json.loads((self.folder / "config.json").read_bytes(), object_hook=essential)
        return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()

    def sampled_digest(self) -> str:
        """Of some of the weights' bytes, which is all that a checkpoint of format version 1 knows of its model."""
        digest = hashlib.sha256()
        for file in self.files:
            with file.open("rb") as opened:
                for place in range(0, file.stat().st_size, max(4096, file.stat().st_size // 1024)):
                    opened.seek(place)
                    digest.update(opened.read(4096))
        return digest.hexdigest()

    def has_tower_of(self, other: "Source") -> bool:
        ours, theirs = ({name for name in source.tensors if ".visual." in name} for source in (self, other))
        return self == other or (
            ours == theirs
            and self.config.vision_config.to_dict() == other.config.vision_config.to_dict()
            and all(torch.equal(self.read(name), other.read(name)) for name in ours)
        )

    def linked_copy(self, folder: Path) -> Path:
        """A folder of links to the checkpoint's files, with the config as it is here."""
        folder.mkdir()
        for file in {*self.folder.iterdir(), *self.files}:
            if file.name != "config.json":
                (folder / file.name).symlink_to(file.resolve())
        self.config.save_pretrained(folder)
        return folder
