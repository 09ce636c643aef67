"""Takes a config apart. The commands build what they need from these, and nothing below sees a whole config."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mmsp.attention.modes.base import Mode
from mmsp.attention.modes.llama3 import Llama3
from mmsp.checkpoints.model_files.chat_template import Prompting, thinks_by_default
from mmsp.checkpoints.model_files.editing import ModelFiles, edit_model_files
from mmsp.checkpoints.model_record import MODEL_FILE, ModelRecord
from mmsp.checkpoints.sharded import is_sharded
from mmsp.checkpoints.stacking import must_merge, read_carried, stack, stated_positions
from mmsp.config import Config, keys
from mmsp.data.batch import Batcher, build_sample, workload
from mmsp.data.datasets import RowNumbers, Rows, select_rows
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.frames import load_frames
from mmsp.data.sampler import Sampler
from mmsp.data.shard import Sharder
from mmsp.data.splitting import holds_out_by_path
from mmsp.data.stores import Preprocessor, decoding, media_limits
from mmsp.data.thinking import data_has_thoughts, stored_thinking
from mmsp.distributed.cores import decoding_threads
from mmsp.distributed.device import compute_capability, device_name, is_gpu
from mmsp.distributed.memory import device_capacity
from mmsp.distributed.world import World
from mmsp.engines.choice import choose_precision, describe_sharding
from mmsp.engines.deepspeed_config import resolve
from mmsp.errors import UserError, require_extra
from mmsp.kernel_choice.choice import Kernels
from mmsp.methods import choose_method
from mmsp.methods.base import Method
from mmsp.planning import planner as planning
from mmsp.planning.hardware import Profile, nearest_profile, read_profile
from mmsp.planning.inputs import INPUT_STRIDE, Sizes
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster, Workload
from mmsp.sharded_model.building import Model, Reference, build_policy, check_reference, vision_rules
from mmsp.sharded_model.feed import Feeder
from mmsp.sharded_model.into_engine import ModelLoader
from mmsp.sharded_model.memory_budget import MemoryBudget
from mmsp_models.adapters.lora import fetch_adapter
from mmsp_models.errors import ModelError
from mmsp_models.loading.edited import EditedSource
from mmsp_models.loading.new_tokens import NewTokens
from mmsp_models.loading.quantising import bytes_per_weight
from mmsp_models.model_parallel.columns import check_tensor_size
from mmsp_models.model_parallel.stages import check_pipeline_size
from mmsp_models.weights.source import Quantisation, Source
from mmsp_processors.store.reading import Store
from mmsp_processors.text.templates import can_think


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
    """The config's, or one that can serve the model's attention."""
    mode = config.mode(node_size)
    return Llama3() if source.family.selects_keys and not mode.serves_selection else mode


def find_adapter(config: Config) -> Path | None:
    return _fetch_adapters(config, [config.kept_adapter])[0] if config.kept_adapter else None


def make_method(config: Config) -> Method:
    return choose_method(config.stage, config.part(keys.PreferenceKeys), config.cutoff_len)


def check_experts(config: Config, source: Source) -> None:
    if source.experts % (size := config.expert_parallel_size):
        raise UserError(f"expert_parallel_size {size} does not divide the {source.experts} experts of {source.name}.")


def make_policy(config: Config) -> Model:
    source, precision = open_source(config), choose_precision(config.part(keys.EngineKeys))
    check_experts(config, source)
    policy = build_policy(source, config.part(keys.MethodKeys), find_adapter(config), precision, config.recomputes)
    check_dividing(config, policy)
    return policy


def check_dividing(config: Config, model: Model) -> None:
    if config.tensor_parallel_size > 1:
        check_tensor_size(model.family, config.tensor_parallel_size)
    check_pipeline_size(model.family, config.pipeline_parallel_size)


def open_reference(config: Config, policy: Model) -> Reference:
    source = policy.source
    if not (make_method(config).needs_reference and (config.ref_model or config.ref_model_adapters)):
        return Reference(source)
    base = Source(source.name, source.revision, source.cache_dir)
    if config.ref_model and config.ref_model != source.name:
        base = Source(config.ref_model, None, source.cache_dir)
    merged = _fetch_adapters(config, config.ref_model_adapters)
    own = read_carried(base, merged if config.inherit_settings else ())
    kept = merged.pop() if merged and not must_merge(merged[-1], base) else None
    # It must read the policy's tokens, at the policy's positions unless it was trained with its own.
    carried = replace(
        own,
        tokens=max(own.tokens, source.carried.tokens, key=len),
        rows=own.rows or (source.carried.rows if base.name == source.name else None),
        chat_template=source.carried.chat_template,
    )
    positions = carried.with_positions(source.scaling, source.window)
    other = replace(
        stack(base, merged, carried),
        scaling=positions.scaling,
        window=positions.window,
        quantisation=_quantisation(config, config.ref_model_quantization_bit)
        if config.ref_model
        else source.quantisation,
        new_tokens=source.new_tokens,
    )
    check_reference(policy, other)
    return Reference(source if other == source else other, kept)


def check_installed(config: Config) -> None:
    """Names a missing package before anything is read."""
    config.mode().check_installed()
    if config.quantization_bit or config.ref_model_quantization_bit:
        require_extra("bitsandbytes", "bitsandbytes", "quantization_bit")


def check_setup(config: Config, policy: Model, ranks: int) -> None:
    """Names a mistake in `ref_model` or in a DeepSpeed file before any weights load."""
    check_installed(config)
    check_experts(config, (reference := open_reference(config, policy)).source)
    if reference.adapter or (config.ref_model and config.parallel_sizes.per_model > 1):
        model = reference.build(policy)
        try:
            check_dividing(config, model)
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
        optimizer = optimizer.model_copy(update={"loraplus_lr_ratio": None})
    parts = config.part(keys.ComputeKeys), config.part(keys.EngineKeys), optimizer
    return ModelLoader(world, make_mode(config, source, world.node_size), kernels, *parts, config.seed, stages)


def make_model_files(
    config: Config, source: Source, record: ModelRecord | None = None, with_limits: bool = True
) -> ModelFiles:
    """Returns the files to write beside a result's weights, among them its `record`."""
    thinking = None if config.enable_thinking == "auto" else config.enable_thinking
    has_tools = bool(record and record.has_tools)
    prompting = Prompting(config.template, config.default_system, thinking, has_tools) if config.stage != "pt" else None
    limits = media_limits(config.part(keys.MediaKeys)) if with_limits else None
    model_files = edit_model_files(source, prompting, limits, record.budget if record else None)
    if record:
        model_files.edited[MODEL_FILE] = record.model_dump_json() + "\n"
    return model_files


def settle_thinking(config: Config, source: Source) -> Config:
    """Returns the config with a value in place of `enable_thinking: auto`."""
    if config.enable_thinking != "auto":
        return config
    thinking = config.with_values({"enable_thinking": True})
    if config.stage == "pt" or not can_think(source.tokenizer, config.template):
        return thinking
    if config.do_train and config.dataset:
        thinks = data_has_thoughts(make_preprocessor(thinking, source).recipe(), config.dataset)
    elif config.do_train and config.tokenized_path:
        thinks = stored_thinking(make_preprocessor(thinking, source).recipe(), Path(config.tokenized_path))
    else:
        thinks = bool(config.template) or thinks_by_default(source.tokenizer)
    return config.with_values({"enable_thinking": thinks})


def make_preprocessor(config: Config, source: Source) -> Preprocessor:
    config = settle_thinking(config, source)
    parts = config.part(keys.DataKeys), config.part(keys.MediaKeys), source, vision_rules(source)
    # The rows are read before the ranks meet.
    ranks = int(os.environ.get("WORLD_SIZE", 0)) or config.world_size or config.sp_size or 1
    kind, streamed_rows = make_method(config).row_kind, config.streamed_rows(ranks)
    return Preprocessor(
        *parts, kind, config.packs, config.score_by, streamed_rows=streamed_rows, group_by_media=config.group_by_media
    )


def load_rows(
    config: Config,
    source: Source,
    run: Path | None = None,
    earlier: dict[str, Any] | None = None,
    home: Path | None = None,
    held_out: RowNumbers | None = None,
) -> tuple[Rows, Rows]:
    """Returns the rows to train on, and those to evaluate on. `Preprocessor` explains `run`, `earlier` and `home`.

    `held_out` takes the place of the rows that `val_size` would choose.
    """
    stores = replace(make_preprocessor(config, source), home=home).stores(config.do_train, run, earlier)
    by_path = holds_out_by_path(earlier or {})
    training, evaluation = select_rows(config.part(keys.DataKeys), *stores, config.seed, held_out, by_path)
    if config.do_train and not len(training):
        if training.datasets and config.val_by_media and len(evaluation) > max(1, config.val_size):
            raise UserError(
                "val_size leaves no rows to train on, since they all belong to one video, image or document, and are "
                "held out together. Set eval_dataset instead, or val_by_media: false to divide them all the same."
            )
        if training.datasets:
            raise UserError(f"val_size {config.val_size} leaves no rows to train on. Lower it.")
        raise UserError(f"{training.store.home} holds only evaluation data, and no rows to train on. Set dataset.")
    return training, evaluation


def make_sampler(config: Config, source: Source, ranks: int, rows: tuple[Rows, Rows] | None = None) -> Sampler:
    parts = config.part(keys.BatchKeys), config.part(keys.DataKeys)
    sampler = Sampler(rows or load_rows(config, source), *parts, config.batch_size(ranks), config.packs)
    sampler.steps *= config.do_train
    check_vocabulary(source, sampler.stores)
    return sampler


def check_vocabulary(source: Source, stores: Sequence[Store]) -> None:
    """A token may have been added to the tokenizer alone."""
    size = source.config.get_text_config().vocab_size
    if len(source.tokenizer) > size and (highest := max(store.highest_token for store in stores)) >= size:
        raise UserError(
            f"The data holds the token {source.tokenizer.convert_ids_to_tokens(highest)}, whose id is {highest}, and "
            f"{source.name} has embeddings for only {size} tokens. Set resize_vocab."
        )


def measure(config: Config, policy: Model) -> Sizes:
    """No engine may hold the policy yet."""
    model, rules, value_bytes = policy.sizes, policy.rules, policy.precision.compute.itemsize
    master_bytes = policy.precision.master.itemsize
    return Sizes(
        **vars(model),
        **describe_sharding(config.engine_name, config.part(keys.EngineKeys)),
        pixel_bytes=rules.patch_values * rules.merge_size**2 if rules else 0,
        cached_bytes=model.feature_width * value_bytes if config.feature_cache_gb and not model.tower_trains else 0,
        value_bytes=value_bytes,
        master_bytes=master_bytes,
        packed_bytes=bytes_per_weight(how) if (how := policy.source.quantisation) else 0,
        optimizer_states=2.03 / master_bytes if config.is_8_bit else 2 * (config.optim != "sgd"),
        recompute=config.recomputes,
        keeps_more=config.keeps_more and model.trained_weights > 0,
        # Experts and n-grams would repeat their traffic.
        input_stride=INPUT_STRIDE if config.save_memory and not (model.experts or model.ngram_width) else 1,
        offload_activations=config.offloads,
        saves_memory=config.save_memory,
        ep_size=config.expert_parallel_size if model.experts else 1,
        tp_size=config.tensor_parallel_size,
        pp_size=config.pipeline_parallel_size,
    )


def local_profile(stated: str | None, world: World) -> Profile:
    """Returns the stated profile or the nearest built-in one, with the memory that the fullest device has left.

    All ranks call it.
    """
    name = "cpu"
    if is_gpu(world.device):
        name = nearest_profile(device_name(world.device), compute_capability(world.device))
    memory = device_capacity(world.device, world.node_size)
    with world.raising_on_all_ranks():
        profile = read_profile(stated or name)
    return replace(world.all_gather(profile)[0], memory_bytes=-world.max_over_ranks(-memory))


def typical_samples(config: Config, policy: Model, sampler: Sampler) -> list[Workload]:
    """The run's first few, for which a pipeline's stages are balanced."""
    batches = chain((records for records, _ in sampler.training_rows()), sampler.evaluation_rows())
    options = policy.rules, make_method(config).has_value_head, config.shares
    return [workload(build_sample([record], [0], *options)) for record in islice(chain.from_iterable(batches), 64)]


def make_planner(
    config: Config, policy: Model, cluster: Cluster, profile: Profile, longest: int, typical: Sequence[Workload] = ()
) -> Planner:
    sizes, mode = measure(config, policy), make_mode(config, policy.source, cluster.node_size)
    return planning.make_planner(
        sizes, mode, cluster, profile, config.sp_size, config.max_tokens_per_rank, longest, typical
    )


def with_fitting_engine(config: Config, policy: Model, cluster: Cluster, profile: Profile, longest: int) -> Config:
    """By default LoRA replicates the model, but not if that leaves no room for `longest` and FSDP would make some."""
    if config.engine or config.engine_name != "replicated" or config.is_8_bit:
        return config
    sharded = config.model_copy(update={"engine": "fsdp"})
    planner, other = (make_planner(each, policy, cluster, profile, longest) for each in (config, sharded))
    tokens = config.max_tokens_per_rank or math.ceil(longest / planner.largest_group)
    fits = tokens <= planner.memory.most_tokens(profile.memory_bytes)
    return config if fits or other.memory.total(tokens) > 0.95 * planner.memory.total(tokens) else sharded


def make_batcher(config: Config, policy: Model, planner: Planner) -> Batcher:
    return Batcher(
        policy.rules,
        planner,
        planner.room,
        last_token_only=make_method(config).has_value_head,
        share_prefix=config.shares,
        group_by_media=config.group_by_media,
    )


def make_feeder(
    config: Config, policy: Model, stores: Sequence[Store], planner: Planner, world: World, cache: FeatureCache | None
) -> Feeder:
    token_cost = policy.family.token_cost(policy.family.decoder.config)
    deal = partial(
        make_mode(config, policy.source, world.node_size).deal, token_cost=token_cost, limit=planner.max_tokens
    )
    how, pinned = decoding(config.part(keys.MediaKeys)), is_gpu(world.device)
    threads = decoding_threads(config.dataloader_num_workers, world.node_size)
    frames = partial(load_frames, rules=policy.rules, cache=cache, how=how, threads=threads, pinned=pinned)
    sharder = Sharder(world, deal, frames, stores, all_media=config.vision_scope == "replicated")
    return Feeder(sharder, MemoryBudget(planner.recomputation_policy_of(world.stage), world))
