"""A prompt's last token is read as a new one, and the cache holds all before it."""

import shutil

import pytest
import torch

from mmsp.errors import UserError
from stock import reference
from support import commands
from support.data import chat

BARE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}"


@pytest.fixture
def bare(tiny, tmp_path):
    """A model with linear attention, an indexer and n-grams, whose template adds nothing to a question."""
    folder = shutil.copytree(tiny("qwen4_exp_text"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(BARE)
    return folder


def test_two_tokens_are_answered_and_one_is_a_bad_row(bare, dataset, tmp_path, capsys):
    keys = dataset([chat("ab"), chat("a"), chat("abcdefgh")]) | {"max_new_tokens": 6, "generation_batch_size": 4}
    found = commands.predict(tmp_path / "out", model_name_or_path=bare, max_skipped_ratio=0.5, **keys)
    assert "fewer than two tokens" in capsys.readouterr().err

    model = reference.load(bare)
    for prompt, tokens in zip(("ab", "abcdefgh"), found.tokens, strict=True):
        ids = torch.tensor([reference.load_processor(bare).encode(prompt)])
        assert tokens == model.generate(ids, do_sample=False, max_new_tokens=6)[0, len(prompt) :].tolist()


def test_a_chat_needs_a_token_before_its_questions(bare):
    with pytest.raises(UserError, match="Cannot ask a question: its prompt has fewer than two tokens"):
        commands.chat("Why?", model_name_or_path=bare)
