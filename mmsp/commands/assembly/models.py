"""Makes a config's models and the files beside its result, without any weights."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmsp.attention.modes.base import Mode
from mmsp.attention.modes.llama3 import Llama3
from mmsp.checkpoints.model_files.chat_template import Prompting
from mmsp.checkpoints.model_files.editing import ModelFiles, edit_model_files
from mmsp.checkpoints.model_record import MODEL_FILE, ModelRecord
from mmsp.checkpoints.sharded import is_sharded
from mmsp.checkpoints.stacking import must_merge, read_carried, stack, stated_positions
from mmsp.config import Config, keys
from mmsp.data.encoding import media_limits
from mmsp.distributed.world import World
from mmsp.engines.choice import choose_precision
from mmsp.engines.deepspeed_config import resolve
from mmsp.errors import UserError, require_extra
from mmsp.kernel_choice.choice import Kernels
from mmsp.sharded_model.building import Model, Reference, build_policy, check_reference
from mmsp.sharded_model.into_engine import ModelLoader
from mmsp_models.adapters.lora import fetch_adapter
from mmsp_models.errors import ModelError
from mmsp_models.loading.edited import EditedSource
from mmsp_models.loading.new_tokens import NewTokens
from mmsp_models.model_parallel.columns import check_tensor_size
from mmsp_models.model_parallel.stages import check_pipeline_size
from mmsp_models.weights.source import Quantisation, Source


def _quantisation(config: Config, bits: int | None) -> Quantisation | None:
    return Quantisation(config.quantization_type, config.double_quantization) if bits else None


def _fetch_adapters(config: Config, names: Sequence[str]) -> list[Path]:
    return [fetch_adapter(name, config.cache_dir) for name in names]


def open_source(config: Config) -> EditedSource:
    """Opens the config's model with its merged adapters. `results.finding` makes the config that names them all."""
    base = Source(config.model_name_or_path, config.model_revision, config.cache_dir)
    folders = _fetch_adapters(config, config.adapters)
    carried = read_carried(base, [folder for folder in folders if config.inherit_settings or is_sharded(folder)])
    positions = carried.with_positions(*stated_positions(dict(config)))
    return replace(
        stack(base, folders[: len(config.merged_adapters)], carried),
        scaling=positions.scaling,
        window=positions.window,
        quantisation=_quantisation(config, config.quantization_bit),
        new_tokens=NewTokens(config.add_tokens, config.add_special_tokens) if config.extends_vocabulary else None,
    )


def make_mode(config: Config, source: Source, node_size: int) -> Mode:
    """Returns the config's mode, or one that can serve the model's attention."""
    mode = config.mode(node_size)
    return Llama3() if source.family.selects_keys and not mode.serves_selection else mode


def mode_notice(config: Config, source: Source) -> str | None:
    """Says so if `make_mode` takes another mode than the config's."""
    if not source.family.selects_keys or config.mode().serves_selection:
        return None
    return (
        f"{config.sequence_parallel_mode} cannot divide this model's sparse attention evenly. Using llama3, in "
        "which each rank gathers the keys of its sample."
    )


def find_adapter(config: Config) -> Path | None:
    return _fetch_adapters(config, [config.kept_adapter])[0] if config.kept_adapter else None


def check_experts(config: Config, source: Source) -> None:
    size = config.expert_parallel_size
    if source.experts % size:
        raise UserError(f"expert_parallel_size {size} does not divide the {source.experts} experts of {source.name}.")


def make_policy(config: Config) -> Model:
    source = open_source(config)
    precision = choose_precision(config.part(keys.EngineKeys))
    check_experts(config, source)
    policy = build_policy(
        source,
        config.part(keys.MethodKeys),
        find_adapter(config),
        precision,
        recompute=config.recomputes,
        has_value_head=config.needs.has_value_head,
    )
    check_model_parallelism(config, policy)
    return policy


def check_model_parallelism(config: Config, model: Model) -> None:
    if config.tensor_parallel_size > 1:
        check_tensor_size(model.family, config.tensor_parallel_size)
    check_pipeline_size(model.family, config.pipeline_parallel_size)


def open_reference(config: Config, policy: Model) -> Reference:
    source = policy.source
    if not (config.has_reference and (config.ref_model or config.ref_model_adapters)):
        return Reference(source)
    base = Source(source.name, source.revision, source.cache_dir)
    if config.ref_model and config.ref_model != source.name:
        base = Source(config.ref_model, None, source.cache_dir)
    merged = _fetch_adapters(config, config.ref_model_adapters)
    brought = read_carried(base, merged if config.inherit_settings else ())
    unmerged = merged.pop() if merged and not must_merge(merged[-1], base) else None
    # It must read the policy's tokens, at the policy's positions unless it was trained with its own.
    shares_base = base.name == source.name
    carried = replace(
        brought,
        tokens=max(brought.tokens, source.carried.tokens, key=len),
        rows=brought.rows or (source.carried.rows if shares_base else None),
        chat_template=source.carried.chat_template,
    )
    positions = carried.with_positions(source.scaling, source.window)
    quantisation = source.quantisation
    if config.ref_model:
        quantisation = _quantisation(config, config.ref_model_quantization_bit)
    other = replace(
        stack(base, merged, carried),
        scaling=positions.scaling,
        window=positions.window,
        quantisation=quantisation,
        new_tokens=source.new_tokens,
    )
    check_reference(policy, other)
    return Reference(source if other == source else other, unmerged)


def check_installed(config: Config) -> None:
    """Names a missing package before anything is read."""
    config.mode().check_installed()
    if config.quantization_bit or config.ref_model_quantization_bit or config.teacher_quantization_bit:
        require_extra("bitsandbytes", "bitsandbytes", "quantization_bit")


def check_setup(config: Config, policy: Model, ranks: int) -> None:
    """Names a mistake in `ref_model` or in a DeepSpeed file before any weights load."""
    check_installed(config)
    reference = open_reference(config, policy)
    check_experts(config, reference.source)
    if reference.adapter or (config.ref_model and config.parallel_sizes.per_model > 1):
        model = reference.build(policy)
        try:
            check_model_parallelism(config, model)
        except ModelError as error:
            raise UserError(f"For ref_model {config.ref_model}: {error}") from None
    if config.is_8_bit:
        require_extra("bitsandbytes", "bitsandbytes", f"optim {config.optim}")
    if config.deepspeed:
        hidden_size = policy.family.decoder.config.hidden_size
        resolve(config.part(keys.EngineKeys), config.part(keys.OptimizerKeys), hidden_size, ranks)


def make_model_loader(
    config: Config, source: Source, world: World, kernels: Kernels, stages: Sequence[int] = ()
) -> ModelLoader:
    optimizer = config.part(keys.OptimizerKeys)
    if config.finetuning_type != "lora":
        optimizer = optimizer.with_values({"loraplus_lr_ratio": None})
    return ModelLoader(
        world=world,
        mode=make_mode(config, source, world.node_size),
        kernels=kernels,
        compute=config.part(keys.ComputeKeys),
        engine=config.part(keys.EngineKeys),
        optimizer=optimizer,
        seed=config.seed,
        stages=stages,
    )


def make_model_files(
    config: Config, source: Source, record: ModelRecord | None = None, with_limits: bool = True
) -> ModelFiles:
    """Returns the files to write beside a result's weights, among them its `record`."""
    thinking = None if config.enable_thinking == "auto" else config.enable_thinking
    has_tools = bool(record and record.has_tools)
    prompting = (
        None if config.reads_plain_text else Prompting(config.template, config.default_system, thinking, has_tools)
    )
    limits = media_limits(config.part(keys.MediaKeys)) if with_limits else None
    model_files = edit_model_files(source, prompting, limits, record.budget if record else None)
    if record:
        model_files.edited[MODEL_FILE] = record.model_dump_json() + "\n"
    return model_files
