"""The models of a run, before they have any weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.config.keys import MethodKeys
from mmsp.engines.base import Precision
from mmsp.errors import UserError
from mmsp.experts.balance import Balance
from mmsp_models.adapters.config import trains_whole
from mmsp_models.adapters.files import listed_tensors, read_value_head
from mmsp_models.adapters.lora import Lora, new_lora
from mmsp_models.adapters.merging_only import why_only_merges
from mmsp_models.adapters.reading import lora_to_train, value_head_shapes
from mmsp_models.families.text import Family, any_trains
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.loading.edited import EditedSource
from mmsp_models.loading.filling import Given, build_empty
from mmsp_models.loading.freezing import freeze, keep_some_layers
from mmsp_models.sizes import ModelSizes
from mmsp_models.weights.source import Source, read_settings
from mmsp_processors.media.rules import VisionRules


@dataclass(frozen=True)
class Model:
    source: EditedSource
    family: Family  # The module, whose parameters are empty until it is loaded.
    rules: VisionRules | None
    precision: Precision
    lora: Lora | None = None
    given: Given = field(default_factory=dict)  # Starting values that are not the source's.
    balance: Balance | None = None  # For a model with experts that trains or is evaluated.

    @cached_property
    def sizes(self) -> ModelSizes:
        """It must first be asked for before an engine holds the model."""
        return self.family.sizes()


def vision_rules(source: Source) -> VisionRules | None:
    """None for a text model."""
    if not issubclass(source.family, VisionLanguageFamily):
        return None
    config, joint = source.config, read_settings(source.folder / "processor_config.json")
    pixels = joint.get("image_processor") or read_settings(source.folder / "preprocessor_config.json")
    stated: Any = {name: tuple(pixels[f"image_{name}"]) for name in ("mean", "std") if f"image_{name}" in pixels}
    sizes = config.vision_config.patch_size, config.vision_config.spatial_merge_size
    rules = source.family.media_rules(config) | stated
    return VisionRules(config.image_token_id, config.video_token_id, *sizes, **rules)


def _shapes(family: Family) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in family.model.state_dict().items()}


def _choose_weights(family: Family, keys: MethodKeys, vocabulary: Sequence[str]) -> None:
    only = keys.train_mm_proj_only
    tower, projector = keys.freeze_vision_tower or only, keys.freeze_multi_modal_projector and not only
    freeze(family, tower=tower, projector=projector, language_model=keys.freeze_language_model or only)
    if keys.finetuning_type == "freeze":
        keep_some_layers(family, keys.freeze_trainable_layers, keys.freeze_trainable_modules, keys.freeze_extra_modules)
    for weight in (family.decoder.embed_tokens.weight, family.head_weight) if vocabulary else ():
        weight.requires_grad_()


def _new_lora(family: Family, keys: MethodKeys, vocabulary: Sequence[str], dropout: float) -> Lora:
    options = {"r": keys.lora_rank, "lora_alpha": keys.lora_alpha or 2 * keys.lora_rank, "lora_dropout": dropout}
    options |= {"use_rslora": keys.use_rslora, "use_dora": keys.use_dora}
    return new_lora(family.model, keys.lora_target, [*dict.fromkeys([*keys.additional_target, *vocabulary])], **options)


def build_policy(
    source: EditedSource, keys: MethodKeys, adapter: Path | None, precision: Precision, recompute: bool
) -> Model:
    """The model to train. `adapter` is the folder of a LoRA adapter to go on with."""
    family = build_empty(source, recompute)
    vocabulary = ["embed_tokens", *["lm_head"] * (keys.stage != "rm")] if source.new_tokens else []
    _choose_weights(family, keys, vocabulary)
    lora, dropout = None, keys.lora_dropout if keys.predicts_tokens else 0.0
    if adapter:
        shapes = _shapes(family) | (value_head_shapes(source) if keys.stage == "rm" else {})
        lora = lora_to_train(adapter, source, shapes, dropout)
        has_new_tokens = source.fresh_rows and not source.adapters
        if keys.finetuning_type == "lora" and has_new_tokens and not trains_whole(lora.config, "embed_tokens.weight"):
            raise UserError(f"{adapter} trains no embedding, so new tokens could not train. Set create_new_adapter.")
    elif keys.finetuning_type == "lora":
        lora = _new_lora(family, keys, vocabulary, dropout)
    if lora:
        lora.inject(family.model)
        if any_trains(parameter for module in family.never_trained() for parameter in module.parameters()):
            raise UserError("additional_target includes the attention's indexer, which cannot be trained.")
    given = dict(lora.values) if lora else {}
    if keys.stage == "rm":
        family.add_value_head()
        given |= read_value_head(adapter) if adapter else source.value_head()
    if not any(parameter.requires_grad for parameter in family.parameters()):
        raise UserError("The freeze_* keys leave nothing to train.")
    return Model(source, family, vision_rules(source), precision, lora, given, _balance(source, keys))


def _balance(source: Source, keys: MethodKeys) -> Balance | None:
    """Without the key, the loss is there if the model's config asks `transformers` for it."""
    if not source.experts:
        return None
    text, weight = source.config.get_text_config(), keys.moe_aux_loss_coef
    if weight is None:
        weight = text.router_aux_loss_coef if getattr(text, "output_router_logits", False) else 0.0
    return Balance(source.experts, text.num_experts_per_tok, weight)


class Reference(NamedTuple):
    """What DPO and KTO compare the policy with."""

    source: EditedSource
    adapter: Path | None = None  # It is not merged, so that a policy which starts from it gives the same scores.

    def __str__(self) -> str:
        checkpoints = [weights.folder for weights in self.source.checkpoints]
        adapters = [str(folder) for folder in (*self.source.adapters, *checkpoints, self.adapter) if folder]
        named = f"with {' and '.join(adapters)}" if adapters else "without any adapter"
        return f"{self.source.name}{' in 4 bits' * bool(self.source.quantisation)}, {named}"

    def has_tower_of(self, other: Source) -> bool:
        adapts_tower = self.adapter and any("visual." in name for name in listed_tensors(self.adapter))
        return not adapts_tower and self.source.has_tower_of(other)

    def build(self, policy: Model) -> Model:
        family, lora = build_empty(self.source, False), None
        if self.adapter:
            lora = lora_to_train(self.adapter, self.source, _shapes(family), 0.0)
            lora.inject(family.model)
        given = lora.values if lora else {}
        return Model(self.source, family.requires_grad_(False), policy.rules, policy.precision, lora, given)


def check_reference(policy: Model, reference: EditedSource) -> None:
    source = policy.source
    for adapter in reference.adapters:
        if reference.quantisation and (reason := why_only_merges(adapter, reference)):
            raise UserError(
                f"{adapter} {reason}, so the reference must merge it, and 4 bits would lose most of it. Name the "
                "reference's base in ref_model, without ref_model_quantization_bit."
            )
    if reference.folder == source.folder:
        return
    if vision_rules(reference) != policy.rules:
        raise UserError(f"ref_model {reference.name} has other vision settings than {source.name}.")
    ours, theirs = source.tokenizer.get_vocab(), reference.tokenizer.get_vocab()
    differs = any(theirs.get(token, number) != number for token, number in ours.items())
    if differs or len(ours) > reference.config.get_text_config().vocab_size:
        raise UserError(f"ref_model {reference.name} has another vocabulary than {source.name}.")
