"""Which of a model's own weights train."""

from collections.abc import Sequence

from mmsp_models.errors import ModelError
from mmsp_models.families.text import Family
from mmsp_models.families.vision_language import VisionLanguageFamily


def freeze(family: Family, *, tower: bool, projector: bool, language_model: bool) -> None:
    """As in LLaMA-Factory, the switches apply to vision-language models only."""
    if isinstance(family, VisionLanguageFamily):
        family.requires_grad_(not language_model)
        family.tower.requires_grad_(not tower)
        family.projector.requires_grad_(not projector)
    for module in family.never_trained():
        module.requires_grad_(False)


def keep_some_layers(family: Family, count: int, modules: Sequence[str], extra: Sequence[str]) -> None:
    """Freezes the language model, except `modules` of its last `count` layers, or of its first if that is negative.

    As in LLaMA-Factory, an `extra` module is every one whose name holds that word, so `norm` is the layers' norms too.
    """
    layers = list(family.decoder.layers)
    inside = {name for layer in layers for name, _ in layer.named_children()} | {"all"}
    outside = {name for name, part in family.decoder.named_children() if list(part.parameters())} ^ {
        "layers",
        "lm_head",
    }
    for key, names, known in (("freeze_trainable_modules", modules, inside), ("freeze_extra_modules", extra, outside)):
        if unknown := [name for name in names if name not in known]:
            raise ModelError(f"{key} names {unknown[0]}, and this model has {', '.join(sorted(known))}.")
    chosen = layers[-count:] if count > 0 else layers[:-count]
    parts = [part for layer in chosen for name, part in layer.named_children() if {name, "all"} & set(modules)]
    named = [*family.decoder.named_parameters(), ("lm_head.weight", family.head_weight)]
    kept = {weight for part in parts for weight in part.parameters()}
    kept |= {weight for name, weight in named if any(word in name for word in extra)}
    for _, weight in named:
        weight.requires_grad_(weight.requires_grad and weight in kept)
