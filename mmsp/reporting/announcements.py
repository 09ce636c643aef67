"""Words the notices about a run's model, data and memory, which the user gets before its first step."""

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
from mmsp_processors.notes import beside_metrics
from mmsp_processors.store.reading import REPORT, Store

_TOLERATED_IDLE_SHARE = 0.25


def about_model(source: EditedSource, stores: Sequence[Store]) -> Iterator[str]:
    yield from _about_new_tokens(source)
    if source.adapters:
        yield f"Merging {' and '.join(map(str, source.adapters))} into the model as it loads."
    if source.quantisation:
        yield f"The decoder's frozen matrices are held in 4 bits ({source.quantisation.kind})."
    if getattr(source.config.get_text_config(), "attention_dropout", 0):
        yield "The model's attention dropout is set to 0."
    yield from _about_rope_scaling(source, stores)


def _about_new_tokens(source: EditedSource) -> Iterator[str]:
    if source.new_tokens:
        vocabulary = source.plain.tokenizer.get_vocab()
        existing = [token for listed in source.new_tokens for token in listed if token in vocabulary]
        if existing:
            yield f"The tokenizer already has {', '.join(existing)}, and keeps that as it is."
        if rows := source.fresh_rows:
            size = source.config.get_text_config().vocab_size
            yield f"Adding {counted(len(rows), 'token')}, from id {rows[0]}. The embedding has {size:,} rows."
    if tokens := source.carried.tokens:
        yield f"The trained model brings {counted(len(tokens), 'token')} of its own, such as {tokens[0].content}."


def _about_rope_scaling(source: EditedSource, stores: Sequence[Store]) -> Iterator[str]:
    is_stated = source.scaling != source.carried.scaling  # Otherwise the trained model has brought its scaling.
    if is_stated and not source.is_scaled:
        yield "rope_scaling changes nothing: cutoff_len is within the model's own length."
    reports = [store.report for store in stores]
    if not all("highest_position" in report for report in reports):  # A store of format version 1 lacks it.
        return
    highest = max(report["highest_position"] for report in reports)
    limit = source.own_config.get_text_config().max_position_embeddings
    if is_stated and source.is_scaled and highest < limit:
        yield (
            f"Warning: the data's highest position is {highest:,}, which fits the model's own {limit:,} without "
            "rope_scaling. Scaling harms a model's sense of where and when things are, so remove that key unless you "
            "will serve longer inputs."
        )
    if not source.is_scaled and highest >= limit:
        yield (
            f"Warning: the data's highest position is {highest:,}, beyond the model's own {limit:,}. See rope_scaling."
        )


def about_training(family: nn.Module, lora_rank: int | None) -> str:
    """Counts the parameters that train, by part. It must be called before an engine has sharded the model."""
    counts: Counter[str] = Counter()
    for name, parameter in family.named_parameters():
        if not parameter.requires_grad:
            continue
        part = part_of(name)
        if lora_rank and ".lora_" not in name:
            part += " (whole)"
        counts[part] += parameter.numel()
    total = sum(parameter.numel() for parameter in family.parameters())
    share = f"{counts.total():,} of {total:,} parameters ({counts.total() / total:.2%})"
    with_lora = f", with LoRA of rank {lora_rank}" if lora_rank else ""
    parts = ", ".join(f"{part} {count:,}" for part, count in counts.most_common())
    return f"Training {share}{with_lora}: {parts}."


def about_stores(
    stores: Sequence[Store], skips: Skips, media: MediaKeys, deletes: bool = False, has_own_metrics: bool = False
) -> Iterator[str]:
    """`deletes` says that the run leaves out the rows that were shortened."""
    for store in stores:
        for notice in store.report.get("notices", []):
            yield beside_metrics(notice) if has_own_metrics else notice
        for outcome in ("shortened", "skipped"):
            rows = store.report[outcome]
            if rows and deletes and outcome == "shortened":
                first = f"{rows[0]['dataset']} row {rows[0]['row']}"
                yield (
                    f"Warning: leaving out {counted(len(rows), 'row')} above the limit of a sample's length, such as "
                    f"{first}. To keep them, set truncation_strategy shorten."
                )
            elif rows:
                some = f"1 row is {outcome}:" if len(rows) == 1 else f"{len(rows)} rows are {outcome}, such as"
                yield f"{some} {describe_row(rows[0])}. See {store.folder / REPORT}."
    videos = [video for video in videos_of_stores(stores) if not (deletes and video.is_shortened)]
    yield from about_frame_rate(videos, media)
    yield from skips.warnings()


def about_overlap(training: Rows, evaluation: Rows, is_split: bool) -> Iterator[str]:
    """Warns of videos that are both trained and evaluated on. `is_split` says that `val_size` chose the rows."""
    evaluated = set(_video_files(evaluation))
    if not evaluated:
        return
    shared = evaluated.intersection(_video_files(training))
    if shared:
        advice = " With val_by_media: true, whole videos are held out." if is_split else ""
        yield (
            f"Warning: training also uses {len(shared):,} of the {counted(len(evaluated), 'video')} in the evaluation "
            f"data, such as {min(shared)}, so its scores may be too good.{advice}"
        )


def _video_files(rows: Rows) -> Iterator[str]:
    for media in rows.media():
        yield from (medium.sources[0] for medium in media if medium.kind == "video")


def about_pipeline(stages: Sequence[int], samples: int) -> Iterator[str]:
    """Lists the stages' layers, and warns of idle stages. `samples` counts those of one pipeline in a step."""
    if len(stages) < 2:
        return
    yield f"The pipeline's stages have {', '.join(map(str, stages[:-1]))} and {stages[-1]} layers."
    samples = max(1, samples)
    bubble = len(stages) - 1
    idle_share = bubble / (samples + bubble)
    if idle_share > _TOLERATED_IDLE_SHARE:
        yield (
            f"Warning: with {counted(samples, 'sample')} in a step for each pipeline, the stages are idle "
            f"for at least {idle_share:.0%} of the time. Raise global_batch_size, or lower pipeline_parallel_size."
        )


def about_memory(planner: Planner, tokens: int, host_bytes: int) -> Iterator[str]:
    """Warns if a rank that holds `tokens` may overfill its device, or its `host_bytes` of the node's memory."""
    memory = planner.memory
    device_bytes = planner.profile.memory_bytes
    if tokens > memory.most_tokens(device_bytes):
        yield _may_not_fit(tokens, "device", needed=memory.total(tokens), available=device_bytes)
    if memory.on_host(tokens) > host_bytes:
        yield _may_not_fit(tokens, "host", needed=memory.on_host(tokens), available=host_bytes)


def _may_not_fit(tokens: int, place: str, needed: float, available: float) -> str:
    return (
        f"Warning: this may not fit. With {tokens} tokens a rank needs about {needed / 2**30:.1f} GiB of "
        f"{place} memory, and has {available / 2**30:.1f} GiB. Run mmsp plan to compare settings."
    )
