"""Chooses which of a model's own weights train."""

from collections.abc import Sequence

from mmsp_models.errors import ModelError
from mmsp_models.families.text import Family
from mmsp_models.families.vision_language import VisionLanguageFamily


def freeze(family: Family, *, tower: bool, projector: bool, language_model: bool) -> None:
    """Freezes the named parts. As in LLaMA-Factory, the three switches apply to vision-language models only."""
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
    layer_modules = {name for layer in layers for name, _ in layer.named_children()}
    decoder_modules = {name for name, module in family.decoder.named_children() if list(module.parameters())}
    _require_known("freeze_trainable_modules", modules, layer_modules | {"all"})
    _require_known("freeze_extra_modules", extra, (decoder_modules - {"layers"}) | {"lm_head"})

    trained_layers = layers[-count:] if count > 0 else layers[:-count]
    trained = set()
    for layer in trained_layers:
        for name, module in layer.named_children():
            if name in modules or "all" in modules:
                trained.update(module.parameters())

    named_weights = [*family.decoder.named_parameters(), ("lm_head.weight", family.head_weight)]
    trained.update(weight for name, weight in named_weights if any(word in name for word in extra))
    for _, weight in named_weights:
        if weight not in trained:
            weight.requires_grad_(False)


def _require_known(key: str, names: Sequence[str], known: set[str]) -> None:
    for name in names:
        if name not in known:
            raise ModelError(f"{key} names {name}, and this model has {', '.join(sorted(known))}.")
