"""Builds the models of a run, without any weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from mmsp.config.keys import MethodKeys
from mmsp.data.encoding import vision_rules
from mmsp.engines.base import Precision
from mmsp.errors import UserError
from mmsp.experts.balance import Balance
from mmsp_models.adapters.config import trains_whole
from mmsp_models.adapters.files import listed_tensors, read_value_head
from mmsp_models.adapters.lora import Lora, new_lora
from mmsp_models.adapters.merging_only import why_only_merges
from mmsp_models.adapters.reading import lora_to_train, value_head_shapes
from mmsp_models.families.text import Family, any_trains
from mmsp_models.loading.edited import EditedSource
from mmsp_models.loading.filling import Given, build_empty
from mmsp_models.loading.freezing import freeze, keep_some_layers
from mmsp_models.sizes import ModelSizes
from mmsp_models.weights.source import Source
from mmsp_processors.media.rules import VisionRules


@dataclass(frozen=True)
class Model:
    """A model as it is built. An engine later fills and shards `family`, and the other fields describe the whole."""

    source: EditedSource
    family: Family  # The module, whose parameters are empty until it is loaded.
    rules: VisionRules | None
    precision: Precision
    sizes: ModelSizes
    trained_shapes: list[tuple[str, list[int]]]  # The name and the shape of each parameter that trains.
    lora: Lora | None = None
    given: Given = field(default_factory=dict)  # These starting values are not the source's.
    balance: Balance | None = None  # Only a model with experts that trains or is evaluated has one.

    def frozen(self) -> "Model":
        """Freezes the module, and returns the model as it then is."""
        self.family.requires_grad_(False)
        return replace(self, sizes=self.family.sizes(), trained_shapes=[], balance=None)


def _shapes(family: Family) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in family.model.state_dict().items()}


def _choose_weights(family: Family, keys: MethodKeys, trains_vocabulary: bool) -> None:
    if keys.train_mm_proj_only:
        freeze(family, tower=True, projector=False, language_model=True)
    else:
        freeze(
            family,
            tower=keys.freeze_vision_tower,
            projector=keys.freeze_multi_modal_projector,
            language_model=keys.freeze_language_model,
        )
    if keys.finetuning_type == "freeze":
        keep_some_layers(family, keys.freeze_trainable_layers, keys.freeze_trainable_modules, keys.freeze_extra_modules)
    if trains_vocabulary:
        family.decoder.embed_tokens.weight.requires_grad_()
        family.head_weight.requires_grad_()


def _new_lora(family: Family, keys: MethodKeys, trains_vocabulary: bool, dropout: float, has_value_head: bool) -> Lora:
    trained_whole = list(keys.additional_target)
    if trains_vocabulary:
        trained_whole += ["embed_tokens"] if has_value_head else ["embed_tokens", "lm_head"]
    return new_lora(
        family.model,
        keys.lora_target,
        list(dict.fromkeys(trained_whole)),
        r=keys.lora_rank,
        lora_alpha=keys.lora_alpha or 2 * keys.lora_rank,
        lora_dropout=dropout,
        use_rslora=keys.use_rslora,
        use_dora=keys.use_dora,
    )


def _lora(
    family: Family, source: EditedSource, keys: MethodKeys, adapter: Path | None, has_value_head: bool
) -> Lora | None:
    """Returns the adapter in the folder `adapter`, or a new one if the keys ask for LoRA."""
    is_lora = keys.finetuning_type == "lora"
    dropout = keys.lora_dropout if keys.predicts_tokens else 0.0
    if not adapter:
        return _new_lora(family, keys, bool(source.new_tokens), dropout, has_value_head) if is_lora else None
    shapes = _shapes(family)
    if has_value_head:
        shapes |= value_head_shapes(source)
    lora = lora_to_train(adapter, source, shapes, dropout)
    has_new_tokens = source.fresh_rows and not source.adapters
    if is_lora and has_new_tokens and not trains_whole(lora.config, "embed_tokens.weight"):
        raise UserError(f"{adapter} trains no embedding, so new tokens could not train. Set create_new_adapter.")
    return lora


def build_policy(
    source: EditedSource,
    keys: MethodKeys,
    adapter: Path | None,
    precision: Precision,
    recompute: bool,
    has_value_head: bool = False,
) -> Model:
    """Builds the model to train. `adapter` is the folder of a LoRA adapter to go on with."""
    family = build_empty(source, recompute)
    _choose_weights(family, keys, trains_vocabulary=bool(source.new_tokens))
    given = {}
    lora = _lora(family, source, keys, adapter, has_value_head)
    if lora:
        lora.inject(family.model)
        if any(any_trains(module.parameters()) for module in family.never_trained()):
            raise UserError("additional_target includes the attention's indexer, which cannot be trained.")
        given = dict(lora.values)
    if has_value_head:
        family.add_value_head()
        given |= read_value_head(adapter) if adapter else source.value_head()
    trained_shapes = [(name, list(weight.shape)) for name, weight in family.named_parameters() if weight.requires_grad]
    if not trained_shapes:
        raise UserError("The freeze_* keys leave nothing to train.")
    return Model(
        source=source,
        family=family,
        rules=vision_rules(source),
        precision=precision,
        sizes=family.sizes(),
        trained_shapes=trained_shapes,
        lora=lora,
        given=given,
        balance=_balance(source, keys),
    )


def _balance(source: Source, keys: MethodKeys) -> Balance | None:
    """Without the key, the loss is there if the model's config asks `transformers` for it."""
    if not source.experts:
        return None
    text = source.config.get_text_config()
    weight = keys.moe_aux_loss_coef
    if weight is None:
        weight = text.router_aux_loss_coef if getattr(text, "output_router_logits", False) else 0.0
    return Balance(source.experts, text.num_experts_per_tok, weight)


class Reference(NamedTuple):
    """The frozen model that a method compares the policy with."""

    source: EditedSource
    adapter: Path | None = None  # It is not merged, so that a policy which starts from it gives the same scores.

    def __str__(self) -> str:
        checkpoints = [weights.folder for weights in self.source.checkpoints]
        adapters = [str(folder) for folder in (*self.source.adapters, *checkpoints, self.adapter) if folder]
        named = f"with {' and '.join(adapters)}" if adapters else "without any adapter"
        bits = " in 4 bits" if self.source.quantisation else ""
        return f"{self.source.name}{bits}, {named}"

    def other_than(self, policy: EditedSource) -> EditedSource | None:
        """Returns the reference's source, unless that is the policy's own."""
        return None if self.source is policy else self.source

    def has_tower_of(self, other: Source) -> bool:
        adapts_tower = self.adapter and any("visual." in name for name in listed_tensors(self.adapter))
        return not adapts_tower and self.source.has_tower_of(other)

    def build(self, policy: Model) -> Model:
        family = build_empty(self.source, recompute=False)
        lora = None
        if self.adapter:
            lora = lora_to_train(self.adapter, self.source, _shapes(family), dropout=0.0)
            lora.inject(family.model)
        family.requires_grad_(False)
        given = lora.values if lora else {}
        return Model(self.source, family, policy.rules, policy.precision, family.sizes(), [], lora, given)


def check_reference(policy: Model, reference: EditedSource) -> None:
    source = policy.source
    for adapter in reference.adapters:
        reason = why_only_merges(adapter, reference) if reference.quantisation else None
        if reason:
            raise UserError(
                f"{adapter} {reason}, so the reference must merge it, and 4 bits would lose most of it. Name the "
                "reference's base in ref_model, without ref_model_quantization_bit."
            )
    if reference.folder == source.folder:
        return
    if vision_rules(reference) != policy.rules:
        raise UserError(f"ref_model {reference.name} has other vision settings than {source.name}.")
    ours = source.tokenizer.get_vocab()
    theirs = reference.tokenizer.get_vocab()
    differs = any(theirs.get(token, number) != number for token, number in ours.items())
    if differs or len(ours) > reference.config.get_text_config().vocab_size:
        raise UserError(f"ref_model {reference.name} has another vocabulary than {source.name}.")
