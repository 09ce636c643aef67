"""Draws the Row tab: one row as the model reads it, and how the ranks divide it."""

from mmsp.commands.preview import charts
from mmsp.commands.preview.cards import rank_cards
from mmsp.commands.preview.conversation import conversation
from mmsp.commands.preview.elements import folded, problem, section
from mmsp.commands.preview.inspection import inspect_record
from mmsp.commands.preview.layers import layer_kinds
from mmsp.commands.preview.omissions import Omissions
from mmsp.commands.preview.rows import RowReader
from mmsp.config import Config
from mmsp.errors import UserError
from mmsp_processors.media.secrets import without_secrets
from mmsp_processors.samples.stream import Record

_MOST_RANKS = 128


def row_view(config: Config, reader: RowReader, number: int, piece: int) -> str:
    sp_size = config.sp_size or min(config.node_size, config.planned_ranks or config.node_size)
    if sp_size > _MOST_RANKS:
        raise UserError(f"sequence_parallel_size is {sp_size}, and this tab draws at most {_MOST_RANKS} ranks.")
    row = reader.rows([number])[number]
    if row.fault:
        refusal = problem(f"{reader.dataset} row {number}: {row.fault}.")
        content = f'<div class="span"><div>{folded(without_secrets(row.content))}</div></div>'
        return refusal + section("What the row holds", content) if row.content else refusal
    if piece >= len(row.records):
        raise UserError(
            f"Piece is {piece}, and {reader.dataset} row {number} has {len(row.records)}. Pieces count from 0."
        )

    record = row.records[piece]
    source = reader.preprocessor.source
    view = inspect_record(config.stating({"sequence_parallel_size": sp_size}), source, record)
    unused = _why_unused(config, reader, record)
    sections = [
        problem(f"A run does not use this row, since {unused}.") if unused else "",
        conversation(view, config, source.tokenizer, pieces=len(row.records)),
        charts.strip(view),
        charts.loads(view, config, has_experts=bool(source.experts)),
        layer_kinds(view.layers),
        f'<div class="pair">{charts.rope(view)}{charts.block_map(view)}</div>',
        rank_cards(view),
    ]
    return "".join(sections)


def _why_unused(config: Config, reader: RowReader, record: Record) -> str:
    if reader.is_stored:
        return Omissions(config, [reader.preprocessor.standing_store()]).reason(record)
    recipe = reader.recipe()
    if config.max_samples and record.row >= config.max_samples and not recipe.is_drawn(recipe.datasets[0]):
        return f"max_samples is {config.max_samples}"
    return Omissions(config, skipped_files=recipe.unwatched).reason(record)
