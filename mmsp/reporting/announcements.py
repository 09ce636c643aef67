"""What a run tells the user about its model, data and memory before its first step."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from mmsp.config.keys import MediaKeys
from mmsp.console import counted
from mmsp.data.datasets import Rows
from mmsp.data.skipping import Skips
from mmsp.data.stores import describe_row
from mmsp.planning.planner import Planner
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_stores
from mmsp_models.loading.edited import EditedSource
from mmsp_models.parts import part_of
from mmsp_processors.store.reading import REPORT, Store


def _about_edits(source: EditedSource) -> Iterator[str]:
    if source.new_tokens:
        known = source.plain.tokenizer.get_vocab()
        if old := [token for listed in source.new_tokens for token in listed if token in known]:
            yield f"The tokenizer already has {', '.join(old)}, and keeps that as it is."
        if rows := source.fresh_rows:
            size = source.config.get_text_config().vocab_size
            yield f"Adding {counted(len(rows), 'token')}, from id {rows[0]}. The embedding has {size:,} rows."
    if tokens := source.carried.tokens:
        yield f"The trained model brings {counted(len(tokens), 'token')} of its own, such as {tokens[0].content}."
    if source.adapters:
        yield f"Merging {' and '.join(map(str, source.adapters))} into the model as it loads."
    if source.quantisation:
        yield f"The decoder's frozen matrices are held in 4 bits ({source.quantisation.kind})."


def about_model(source: EditedSource, stores: Sequence[Store]) -> Iterator[str]:
    yield from _about_edits(source)
    if getattr(source.config.get_text_config(), "attention_dropout", 0):
        yield "The model's attention dropout is set to 0."
    is_stated = source.scaling != source.carried.scaling  # Otherwise the trained model has brought its scaling.
    if is_stated and not source.is_scaled:
        yield "rope_scaling changes nothing: cutoff_len is within the model's own length."
    reports = [store.report for store in stores]
    if not all("highest_position" in report for report in reports):  # A store of format version 1.
        return
    highest = max(report["highest_position"] for report in reports)
    own = source.own_config.get_text_config().max_position_embeddings
    if is_stated and source.is_scaled and highest < own:
        yield (
            f"Warning: the data's highest position is {highest:,}, which fits the model's own {own:,} without "
            "rope_scaling. Scaling harms a model's sense of where and when things are, so remove that key unless you "
            "will serve longer inputs."
        )
    if not source.is_scaled and highest >= own:
        yield f"Warning: the data's highest position is {highest:,}, beyond the model's own {own:,}. See rope_scaling."


def about_training(family: nn.Module, lora_rank: int | None) -> str:
    """No engine may hold the model yet."""
    counts: Counter[str] = Counter()
    for name, parameter in family.named_parameters():
        if parameter.requires_grad:
            counts[part_of(name) + " (whole)" * bool(lora_rank and ".lora_" not in name)] += parameter.numel()
    total, how = sum(parameter.numel() for parameter in family.parameters()), f", with LoRA of rank {lora_rank}"
    parts = ", ".join(f"{part} {count:,}" for part, count in counts.most_common())
    share = f"{counts.total():,} of {total:,} parameters ({counts.total() / total:.2%})"
    return f"Training {share}{how if lora_rank else ''}: {parts}."


def about_stores(stores: Sequence[Store], skips: Skips, media: MediaKeys) -> Iterator[str]:
    for store in stores:
        yield from store.report.get("notices", [])
        for kind in ("shortened", "skipped"):
            if listed := store.report[kind]:
                yield f"{len(listed)} rows are {kind}, such as {describe_row(listed[0])}. See {store.folder / REPORT}."
    yield from about_frame_rate(videos_of_stores(stores), media)
    yield from skips.warnings()


def about_overlap(training: Rows, evaluation: Rows, is_split: bool) -> Iterator[str]:
    """`is_split` says that the evaluation rows were held out of the training data."""
    first, second = (
        (medium.sources[0] for media in rows.media() for medium in media if medium.kind == "video")
        for rows in (evaluation, training)
    )
    if (held_out := set(first)) and (both := held_out.intersection(second)):
        yield (
            f"Warning: training also uses {len(both):,} of the {counted(len(held_out), 'video')} in the evaluation "
            f"data, such as {min(both)}, so its scores may be too good."
            + " With val_by_media: true, whole videos are held out."
            * is_split
        )


def about_pipeline(stages: Sequence[int], samples: int) -> Iterator[str]:
    """`samples` are those of one sequence-parallel group in a step."""
    if stages[1:]:
        yield f"The pipeline's stages have {', '.join(map(str, stages[:-1]))} and {stages[-1]} layers."
        if (idle := (len(stages) - 1) / (max(1, samples) + len(stages) - 1)) > 0.25:
            yield (
                f"Warning: with {counted(max(1, samples), 'sample')} in a step for each pipeline, the stages are idle "
                f"for at least {idle:.0%} of the time. Raise global_batch_size, or lower pipeline_parallel_size."
            )


def about_memory(planner: Planner, tokens: int, host_bytes: int) -> Iterator[str]:
    """For a rank that holds `tokens`, and has `host_bytes` of its node's memory."""
    memory, device_bytes = planner.memory, planner.profile.memory_bytes
    for place, needed, there, fits in (
        ("device", memory.total(tokens), device_bytes, tokens <= memory.most_tokens(device_bytes)),
        ("host", memory.on_host(tokens), host_bytes, memory.on_host(tokens) <= host_bytes),
    ):
        if not fits:
            yield (
                f"Warning: this may not fit. With {tokens} tokens a rank needs about {needed / 2**30:.1f} GiB of "
                f"{place} memory, and has {there / 2**30:.1f} GiB. Run mmsp plan to compare settings."
            )
