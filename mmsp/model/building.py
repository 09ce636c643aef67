"""The models of a run, before they have any weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from mmsp.config.keys import MethodKeys
from mmsp.engines.base import Precision
from mmsp.errors import UserError
from mmsp.objectives.balance import Balance
from mmsp_models.families.text import Family, any_trains
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.adapter_reading import lora_to_train, value_head_shapes
from mmsp_models.weights.loading import Given, build_empty, freeze
from mmsp_models.weights.lora import Lora, new_lora
from mmsp_models.weights.saving import VALUE_HEAD_FILE
from mmsp_models.weights.source import Source, read_settings
from mmsp_processors.media.rules import VisionRules


@dataclass(frozen=True)
class Model:
    source: Source
    family: Family  # The module, whose parameters are empty until it is loaded.
    rules: VisionRules | None
    precision: Precision
    lora: Lora | None = None
    given: Given = field(default_factory=dict)  # Starting values that are not the source's.
    balance: Balance | None = None  # For a model with experts that trains or is evaluated.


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


def build_policy(
    source: Source, keys: MethodKeys, adapter: Path | None, precision: Precision, recompute: bool
) -> Model:
    """The model to train. `adapter` is the folder of a LoRA adapter to go on with."""
    family = build_empty(source, recompute)
    only = keys.train_mm_proj_only
    tower, projector = keys.freeze_vision_tower or only, keys.freeze_multi_modal_projector and not only
    freeze(family, tower=tower, projector=projector, language_model=keys.freeze_language_model or only)
    lora, dropout = None, keys.lora_dropout if keys.predicts_tokens else 0.0
    if adapter:
        shapes = {name: list(tensor.shape) for name, tensor in family.model.state_dict().items()}
        shapes |= value_head_shapes(source) if keys.stage == "rm" else {}
        lora = lora_to_train(adapter, source, shapes, dropout)
    elif keys.finetuning_type == "lora":
        alpha = keys.lora_alpha or 2 * keys.lora_rank
        scale = {"r": keys.lora_rank, "lora_alpha": alpha, "use_rslora": keys.use_rslora}
        lora = new_lora(family.model, keys.lora_target, keys.additional_target, lora_dropout=dropout, **scale)
    if lora:
        lora.inject(family.model)
        if any_trains(parameter for module in family.never_trained() for parameter in module.parameters()):
            if adapter:
                advice = "Merge it with mmsp export, and give the result as model_name_or_path."
                raise UserError(f"{adapter} changes the attention's indexer, which cannot be trained. {advice}")
            raise UserError("additional_target includes the attention's indexer, which cannot be trained.")
    given = dict(lora.values) if lora else {}
    if keys.stage == "rm":
        family.add_value_head()
        given |= load_file(path) if (path := (adapter or source.folder) / VALUE_HEAD_FILE).is_file() else {}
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


def find_reference(policy: Model, name: str | None) -> Source:
    """`name` is `ref_model`."""
    source = policy.source
    if not name or name == source.name:
        return source
    reference = replace(source, name=name, revision=None)
    if vision_rules(reference) != policy.rules:
        raise UserError(f"ref_model {reference.name} has other vision settings than {source.name}.")
    ours, theirs = source.tokenizer.get_vocab(), reference.tokenizer.get_vocab()
    differs = any(theirs.get(token, number) != number for token, number in ours.items())
    if differs or len(ours) > reference.config.get_text_config().vocab_size:
        raise UserError(f"ref_model {reference.name} has another vocabulary than {source.name}.")
    return reference
