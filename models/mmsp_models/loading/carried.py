"""Finds what an adapter changes in its base beside the weights, from its own files, whichever program wrote them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import AutoConfig

from mmsp_models.adapters.folding import HEAD, is_table, plain_name
from mmsp_models.adapters.trainer_args import SWIFT_FILE, adapter_tokens, factory_args, swift_args
from mmsp_models.errors import ModelError
from mmsp_models.families.text import windowed_layers
from mmsp_models.weights.saving import BASE_CONFIG_FILE
from mmsp_models.weights.source import RopeScaling, Source, Window
from mmsp_models.weights.tokenizer_files import AddedToken, read_added_tokens, read_chat_template

_SUPPORTED_SCALING = ("linear", "yarn")
_FACTORY_CUTOFF_LEN = 2048


@dataclass(frozen=True)
class Carried:
    """Holds the changes with which an adapter on its base is the same model as its merged export."""

    tokens: tuple[AddedToken, ...] = ()  # The tokens that the base's tokenizer lacks, in the order of their ids.
    rows: int | None = None  # The rows of the embedding, if they are not the base's.
    chat_template: str | None = None
    scaling: RopeScaling | None = None
    window: Window | None = None

    @property
    def changes_vocabulary(self) -> bool:
        return bool(self.tokens or self.rows)

    def with_positions(self, scaling: RopeScaling | None, window: Window | None) -> "Carried":
        """Adds a run's own rope scaling and window. A shorter `cutoff_len` does not undo the scaling."""
        if scaling and self.scaling:
            if scaling.kind != self.scaling.kind:
                raise ModelError(f"rope_scaling is {scaling.kind}, and the adapter has {self.scaling.kind} already.")
            scaling = scaling._replace(length=max(scaling.length, self.scaling.length))
        if window and self.window:
            first_layer = self.window.first_layer if window.first_layer is None else window.first_layer
            window = Window(window.size or self.window.size, first_layer)
        return replace(self, scaling=scaling or self.scaling, window=window or self.window)


def carried_by(folder: Path, shapes: Mapping[str, Sequence[int]], base: Source, below: Carried) -> Carried:
    """Returns the changes of the adapter in `folder`, whose tensors have `shapes`, on top of those `below` it."""
    carried = _with_vocabulary_of(folder, shapes, base, below)
    template = read_chat_template(folder)
    if template and _suits(template, base):
        is_edited = template != read_chat_template(base.folder)
        carried = replace(carried, chat_template=template if is_edited else None)
    if (folder / BASE_CONFIG_FILE).is_file():
        carried = _with_positions_of(folder / BASE_CONFIG_FILE, base, carried)
    return carried


def _with_vocabulary_of(folder: Path, shapes: Mapping[str, Sequence[int]], base: Source, below: Carried) -> Carried:
    """Adds the adapter's tokens, and the number of rows in its embedding or head."""
    carried = below
    tokens = adapter_tokens(folder)
    if tokens:
        carried = replace(carried, tokens=_lacking_tokens(tokens, base, folder))
    base_rows = base.own_config.get_text_config().vocab_size
    tables = {plain_name(name): shape for name, shape in shapes.items() if is_table(name)}
    if tables:
        rows, *_ = next(iter(tables.values()))
        carried = replace(carried, rows=None if rows == base_rows else rows)
    has_only_head = all(name.endswith(HEAD) for name in tables) and not base.own_config.tie_word_embeddings
    embedding_rows = below.rows if has_only_head else carried.rows
    _require_rows(carried.tokens, embedding_rows or base_rows, folder)
    return carried


def _require_rows(tokens: Sequence[AddedToken], rows: int, folder: Path) -> None:
    lost = [token for token in tokens if token.id is not None and token.id >= rows]
    if lost:
        raise ModelError(
            f"{folder} adds the token {lost[0].content} with the id {lost[0].id}, but the embedding has only {rows} "
            "rows, and the adapter saved no others. Train it with embed_tokens in modules_to_save. If it never saw "
            f"that token, remove the tokenizer's files, or new_special_tokens in {SWIFT_FILE}, from its folder."
        )


def _with_next_ids(tokens: Sequence[AddedToken], base: Source) -> list[AddedToken]:
    """Returns the tokens that the base lacks, each once, numbered from the end of its vocabulary."""
    vocabulary = base.tokenizer.get_vocab()
    new = dict.fromkeys(token for token in tokens if token.content not in vocabulary)
    return [token._replace(id=number) for number, token in enumerate(new, start=len(vocabulary))]


def _lacking_tokens(tokens: Sequence[AddedToken], base: Source, folder: Path) -> tuple[AddedToken, ...]:
    """Returns the adapter's tokens that the base lacks. Their ids must continue the base's."""
    if tokens[0].id is None:
        return tuple(_with_next_ids(tokens, base))
    shared = {(token.content, token.id) for token in read_added_tokens(base.folder)}
    others = [token for token in tokens if (token.content, token.id) not in shared]
    vocabulary = base.tokenizer.get_vocab() if others else {}
    lacking = tuple(token for token in others if vocabulary.get(token.content) != token.id)
    for next_id, token in enumerate(lacking, start=len(vocabulary)):
        if token.content in vocabulary or token.id != next_id:
            raise ModelError(
                f"The tokenizer of {folder} does not extend that of {base.name}: it gives {token.content} the id "
                f"{token.id}, and the model's would give it {vocabulary.get(token.content, next_id)}. Check that "
                "model_name_or_path is the model that the adapter was trained on."
            )
    return lacking


def _suits(template: str, base: Source) -> bool:
    """Returns whether a template suits the model.

    The tokenizer of a vision-language model may have a template for text alone, which its processor never uses.
    """
    return not hasattr(base.own_config, "vision_config") or "vision_start" in template


def with_trainers_scaling(carried: Carried, folder: Path, base: Source) -> Carried:
    """Adds the rope scaling that ms-swift or LLaMA-Factory trained with, which is in no config of theirs."""
    text = base.own_config.get_text_config()
    native = text.rope_parameters.get("original_max_position_embeddings") or text.max_position_embeddings
    factory = factory_args(folder)
    swift = swift_args(folder).get("rope_scaling")
    if isinstance(swift, dict):
        kind = swift.get("rope_type") or swift.get("type")
        factor = swift.get("factor") or 1
        trained_native = swift.get("original_max_position_embeddings") or native
    else:
        kind = factory.get("rope_scaling")
        factor = math.ceil(factory.get("cutoff_len", _FACTORY_CUTOFF_LEN) / native)
        trained_native = native
    if not kind or factor in (1, text.rope_parameters.get("factor")):
        return carried
    if kind not in _SUPPORTED_SCALING or factor % 1 or trained_native != native:
        raise ModelError(
            f"{folder} was trained with {kind} rope scaling of {trained_native} positions by {factor}. mmsp supports "
            f"only {' and '.join(_SUPPORTED_SCALING)} scaling of the model's own {native} by a whole factor."
        )
    return replace(carried, scaling=RopeScaling(kind, int(native * factor)))


def _with_positions_of(config_file: Path, base: Source, carried: Carried) -> Carried:
    """Sets the rope scaling and the window by which the config that an adapter trained with differs."""
    trained = AutoConfig.from_pretrained(config_file).get_text_config()
    original = base.own_config.get_text_config()
    scaling = window = None
    kind = trained.rope_parameters["rope_type"]
    factor = trained.rope_parameters.get("factor")
    if factor and factor != original.rope_parameters.get("factor"):
        scaling = RopeScaling(kind, trained.max_position_embeddings)
    windowed = windowed_layers(trained)
    if windowed:
        if windowed != windowed_layers(original):
            window = Window(trained.sliding_window, first_layer=trained.num_hidden_layers - windowed)
        elif trained.sliding_window != original.sliding_window:
            window = Window(trained.sliding_window, first_layer=None)
    return replace(carried, scaling=scaling, window=window)
