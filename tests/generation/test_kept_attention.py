"""Which tokens a later pass may take from the prefill."""

from types import SimpleNamespace

import numpy as np
import pytest

from mmsp.planning.reuse import Reuse
from mmsp.sharded_model.kept_attention import KeptAttention
from mmsp.sharding.layout import Span
from mmsp_processors.samples.sample import NO_TARGET, Sample, Segment

FIRST_TEN = (Span(0, 0, 10),)
CUT = (FIRST_TEN, (Span(0, 10, 12),))


def prompt(ids=range(12), video="a.mp4"):
    """Its tokens 2 to 5 are a video's."""
    ids = np.array(ids)
    span = SimpleNamespace(start=2, stop=6, media=SimpleNamespace(key=video))
    return Sample(ids, np.full(len(ids), NO_TARGET), np.zeros((3, len(ids))), (span,), (Segment(0, len(ids)),))


def known_rows(kept, sample, spans=FIRST_TEN):
    return [(known.rows, known.first) for known in kept.find(sample, spans)]


@pytest.mark.parametrize(
    ("sample", "spans", "expected"),
    [
        (prompt(), FIRST_TEN, [(range(10), 0)]),
        (prompt(), (Span(0, 1, 3), Span(0, 8, 12)), [(range(2), 1), (range(2, 4), 8)]),
        (prompt([0, 1, 2, 3, 4, 5, 6, 99, 8, 9]), FIRST_TEN, [(range(7), 0)]),
        (prompt(video="b.mp4"), FIRST_TEN, [(range(2), 0)]),
    ],
    ids=["the same", "another layout", "another question", "another video"],
)
def test_only_tokens_with_the_same_past_are_known(sample, spans, expected):
    kept = KeptAttention(Reuse(tokens_per_rank=10))
    with kept.for_one_step():
        kept.keeper(prompt(), FIRST_TEN, CUT)
        assert known_rows(kept, sample, spans) == expected


@pytest.mark.parametrize("reuse", [Reuse(tokens_per_rank=9), Reuse(least_tokens=13, tokens_per_rank=10)])
def test_nothing_is_kept_beyond_the_room_or_of_a_short_prompt(reuse):
    kept = KeptAttention(reuse)
    with kept.for_one_step():
        kept.keeper(prompt(), FIRST_TEN, CUT)
        assert known_rows(kept, prompt()) == []


def test_nothing_outlives_a_step():
    kept = KeptAttention(Reuse(tokens_per_rank=100))
    with kept.for_one_step():
        kept.keeper(prompt(), FIRST_TEN, CUT)
    assert kept.keeper(prompt(), FIRST_TEN, CUT) is None
    with kept.for_one_step():
        assert known_rows(kept, prompt()) == []


def test_a_prompt_that_some_rank_has_no_part_of_is_not_kept():
    kept = KeptAttention(Reuse(tokens_per_rank=100))
    with kept.for_one_step():
        kept.keeper(prompt(), FIRST_TEN, (*CUT, ()))
        assert known_rows(kept, prompt()) == []
