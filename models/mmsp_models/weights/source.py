"""Gives the config, the tokenizer and the tensors of a pretrained model, by its folder or its name on the Hub."""

import copy
import hashlib
import json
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
from mmsp_models.weights.positions import scale_rope, sliding_window_keys
from mmsp_models.weights.stored import AnyStored, Stored, stack_experts, stored_shapes

# A model whose weights are in one file gives it one of these two names.
SAFETENSORS = Path("model.safetensors")
PICKLED = Path("pytorch_model.bin")
# These keys of config.json say how it was saved, and nothing of what the model computes.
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
    """Reads one of the JSON files of a model or an adapter. The result is empty if there is no such file."""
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
    length: int  # The tokens that the scaled rope must cover.


class Window(NamedTuple):
    """Describes a sliding window that the user imposes. What is None stays as the model has it."""

    size: int | None
    first_layer: int | None


class Quantisation(NamedTuple):
    """Says how the decoder's frozen weights are held in 4 bits."""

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
        """Returns a folder with everything but the weights, which are fetched only when they are read."""
        return self._fetch(SMALL_FILES)

    @cached_property
    def config(self) -> Any:
        """Returns the model's config with the run's rope scaling and sliding window."""
        config = copy.deepcopy(self.own_config)
        text = config.get_text_config()
        if self.scaling:
            scale_rope(text, self.scaling.kind, self.scaling.length, self.name)
        text.update(self.window_keys)
        return config

    @cached_property
    def window_keys(self) -> dict[str, Any]:
        """Returns the keys of the text config that impose `window`."""
        if not self.window:
            return {}
        return sliding_window_keys(self.own_config, self.window.size, self.window.first_layer, self.name)

    @property
    def is_scaled(self) -> bool:
        return self.config.get_text_config().rope_parameters != self.own_config.get_text_config().rope_parameters

    @property
    def has_other_config(self) -> bool:
        """Returns whether rope scaling or a window changed the model's config."""
        return self.is_scaled or bool(self.window)

    @cached_property
    def own_config(self) -> Any:
        """Returns the config as the model's files state it. It refuses a model that mmsp cannot train exactly."""
        path = self.folder / "config.json"
        stated = read_settings(path)
        if not stated:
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
        scaling = text.rope_parameters.get("rope_type")
        if scaling in ("dynamic", "longrope"):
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
        """Returns the number of routed experts in a layer."""
        return self.family.count_experts(self.config.get_text_config())

    @cached_property
    def _weight_files(self) -> list[Path]:
        for single_file in (SAFETENSORS, PICKLED):
            index = f"{single_file}.index.json"
            folder = self._fetch(["config.json", str(single_file), index])
            if (folder / single_file).is_file():
                return [folder / single_file]
            weight_map = read_settings(folder / index).get("weight_map")
            if weight_map:
                shards = sorted(set(weight_map.values()))
                folder = self._fetch(["config.json", *shards])
                return [folder / name for name in shards]
        return [folder / SAFETENSORS]

    @cached_property
    def tensors(self) -> dict[str, AnyStored]:
        """Returns where each tensor is stored, by its name in the loaded model, which may not be that in the file."""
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
        """Returns the files of the weights, once they are known to be readable."""
        return self._weight_files if self.tensors else []

    @cached_property
    def _renamings(self) -> list[Any]:
        return get_checkpoint_conversion_mapping(self.family.conversions) or []

    def loaded_name(self, name: str) -> str:
        """Returns the name that `transformers` gives a stored tensor when it loads the model."""
        return rename_source_key(name, self._renamings, [])[0]

    def stored_as(self, name: str) -> str:
        """Returns the key of `tensors` that holds a loaded tensor. A tied head is stored as the embedding."""
        if name == "lm_head.weight" and name not in self.tensors and self.config.tie_word_embeddings:
            return self.embedding
        return name

    @property
    def embedding(self) -> str:
        """Returns the loaded name of the embedding's weight."""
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
        """Returns a digest of samples of the weights' bytes, which is all that format version 1 knows of its model."""
        sample_bytes = 4096
        digest = hashlib.sha256()
        for file in self.files:
            file_bytes = file.stat().st_size
            stride = max(sample_bytes, file_bytes // 1024)
            with file.open("rb") as opened:
                for offset in range(0, file_bytes, stride):
                    opened.seek(offset)
                    digest.update(opened.read(sample_bytes))
        return digest.hexdigest()

    def has_tower_of(self, other: "Source") -> bool:
        """Returns whether both models have the same vision tower, in its config and in every weight."""
        if self == other:
            return True
        names = {name for name in self.tensors if ".visual." in name}
        other_names = {name for name in other.tensors if ".visual." in name}
        if not names and not other_names:  # Neither has a tower, nor a config of one.
            return True
        if names != other_names or self.config.vision_config.to_dict() != other.config.vision_config.to_dict():
            return False
        return all(torch.equal(self.read(name), other.read(name)) for name in names)

    def linked_copy(self, folder: Path) -> Path:
        """Makes and returns a folder of links to the model's files, with the config as it is here."""
        folder.mkdir()
        for file in {*self.folder.iterdir(), *self.files}:
            if file.name != "config.json":
                (folder / file.name).symlink_to(file.resolve())
        self.config.save_pretrained(folder)
        return folder
