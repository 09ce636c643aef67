"""The model that a config asks for, before it has any weights."""

from dataclasses import dataclass

import torch
from safetensors.torch import load_file

from mmsp.config import Config
from mmsp.errors import UserError
from mmsp_models.families.text import TextAdapter
from mmsp_models.weights.adapter_reading import lora_to_train, value_head_shapes
from mmsp_models.weights.loading import build_empty, freeze
from mmsp_models.weights.lora import Lora, fetch_adapter, new_lora
from mmsp_models.weights.saving import VALUE_HEAD_FILE
from mmsp_models.weights.source import RopeScaling, Source


def open_source(config: Config) -> Source:
    scaling = config.rope_scaling and RopeScaling(config.rope_scaling, config.cutoff_len)
    return Source(config.model_name_or_path, config.model_revision, config.cache_dir, scaling)


@dataclass(frozen=True)
class Policy:
    """The model to train, still without weights."""

    adapter: TextAdapter
    lora: Lora | None
    given: dict[str, torch.Tensor]  # Starting values that are not the source's.


def design_policy(config: Config, source: Source) -> Policy:
    adapter = build_empty(source, config.recomputes)
    freeze(
        adapter,
        tower=config.freeze_vision_tower or config.train_mm_proj_only,
        projector=config.freeze_multi_modal_projector and not config.train_mm_proj_only,
        language_model=config.freeze_language_model or config.train_mm_proj_only,
    )
    lora, folder = None, source.folder
    if config.finetuning_type == "lora":
        dropout = config.lora_dropout if config.predicts_tokens else 0.0
        if config.adapter_name_or_path:
            folder = fetch_adapter(config.adapter_name_or_path, config.cache_dir)
            shapes = {name: list(tensor.shape) for name, tensor in adapter.model.state_dict().items()}
            shapes |= value_head_shapes(source) if config.stage == "rm" else {}
            lora = lora_to_train(folder, source, shapes, dropout)
        else:
            options = {"r": config.lora_rank, "lora_alpha": config.lora_alpha or 2 * config.lora_rank}
            lora = new_lora(
                adapter.model,
                config.lora_target,
                config.additional_target,
                lora_dropout=dropout,
                use_rslora=config.use_rslora,
                **options,
            )
        lora.inject(adapter.model)
    given = dict(lora.values) if lora else {}
    if config.stage == "rm":
        adapter.add_value_head()
        given |= load_file(folder / VALUE_HEAD_FILE) if (folder / VALUE_HEAD_FILE).is_file() else {}
    if not any(parameter.requires_grad for parameter in adapter.parameters()):
        raise UserError("The freeze_* keys leave nothing to train.")
    return Policy(adapter, lora, given)
