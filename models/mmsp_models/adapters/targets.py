"""Finds the layers and the parameters of a model that `lora_target` names."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from torch import nn

from mmsp_models.adapters import expert_lora
from mmsp_models.adapters.expert_lora import matching
from mmsp_models.errors import ModelError


class Targets(NamedTuple):
    """Holds the full names of what gets LoRA."""

    layers: list[str]  # Linear layers.
    parameters: list[str]  # Stacked experts and routers.


def find_targets(model: nn.Module, targets: Sequence[str], additional: Sequence[str], use_dora: bool) -> Targets:
    """Returns what the `targets` name, outside the `additional` modules, which train whole.

    A target names layers, or a module that holds them. Routers are targets only by their own name, and not by `all`.
    Nothing that is frozen can be a target.
    """
    module_names = [name for name, _ in model.named_modules()]
    layers, parameters = _candidates(model, trained_whole=matching(module_names, additional))
    aliases = {parameter: expert_lora.names_of(parameter) for parameter in parameters}

    # With DoRA, which cannot reach experts, naming a module selects only its linear layers.
    expert_modules = [name.rpartition(".")[0] for name in parameters if ".experts." in name and not use_dora]
    endings = []
    for target in targets:
        endings += _layers_within("all" if target == "all-linear" else target, [*layers, *expert_modules])
    named_endings = [ending for ending in endings if ending != "all"]
    _require_matches("lora_target", named_endings, [*layers, *chain(*aliases.values())])
    _require_matches("additional_target", additional, module_names)

    if use_dora:  # peft has no form of it for stacked experts and routers.
        for ending in named_endings:
            if not matching(layers, [ending]):
                raise ModelError(f"use_dora cannot reach routed experts or routers. Remove {ending} from lora_target.")
        parameters = []
    if "all" in endings:
        endings.append("experts")
    else:
        layers = matching(layers, endings)
    expert_lora.require_both_halves(endings, parameters)
    parameters = [parameter for parameter in parameters if matching(aliases[parameter], endings)]
    if not layers and not parameters:
        raise ModelError("The freeze_* keys leave no layer for LoRA.")
    return Targets(layers, parameters)


def _candidates(model: nn.Module, trained_whole: Iterable[str]) -> Targets:
    """Returns all that could get LoRA: what is unfrozen, and lies outside the modules that are `trained_whole`."""
    excluded = tuple(f"{name}." for name in trained_whole)
    layers = []
    for name, module in model.named_modules():
        # The head is read as a plain weight, in chunks, so it can train only whole.
        is_excluded = f"{name}.".startswith(("lm_head.", *excluded))
        if isinstance(module, nn.Linear) and module.weight.requires_grad and not is_excluded:
            layers.append(name)
    unfrozen = [name for name, weight in model.named_parameters() if weight.requires_grad]
    parameters = expert_lora.adaptable(name for name in unfrozen if not name.startswith(excluded))
    return Targets(layers, parameters)


def _layers_within(target: str, layers: Sequence[str]) -> list[str]:
    """Returns the layers inside the modules that `target` names, or else `target` itself."""
    inside = [layer for layer in layers if f".{target}." in f".{layer}"]
    return inside or [target]


def _require_matches(key: str, endings: Iterable[str], names: Collection[str]) -> None:
    for ending in endings:
        if not matching(names, [ending]):
            advice = "Check it and the freeze_* keys."
            raise ModelError(f"{key}: {ending} matches no layer that is unfrozen and of the right kind. {advice}")
