"""Stop strings, and the keys of generation that a row states for itself."""

import json

import pytest
from transformers import AutoTokenizer

from mmsp.commands.answer import chatting
from mmsp.config import load_config
from mmsp.config.keys import GenerationKeys
from mmsp.errors import UserError
from mmsp.generation.settings import AnswerSettings, before_stop_string, ends_at_stop_string, with_row_keys
from stock import answers, reference
from support import commands, watchers
from support.data import TEXT_ROWS, chat
from support.predictions import predict


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny("qwen2"))


@pytest.mark.parametrize("stop", ["ab", "b, c", "雨が", "<|box_end|>", "\n"])
def test_an_answer_ends_with_the_token_that_completes_a_stop_string(stop, tokenizer):
    ids = tokenizer.encode("a ab, c 雨が降る<|box_end|>.\nmore")
    lengths = range(1, len(ids) + 1)
    expected = next(length for length in lengths if stop in tokenizer.decode(ids[:length]))
    assert next(length for length in lengths if ends_at_stop_string(ids[:length], ["?", stop], tokenizer)) == expected


def test_a_text_is_cut_at_its_earliest_stop_string():
    assert before_stop_string("one. two, three", [",", "."]) == "one"
    assert before_stop_string("one", [","]) == "one"
    assert load_config(stop_strings="a, b").stop_strings == ("a, b",)


def test_a_rows_keys_override_the_configs():
    keys = GenerationKeys(max_new_tokens=9, stop_strings=["."])
    own = with_row_keys(keys, {"temperature": 0.5, "top_k": None, "stop_strings": "!"}, "The column")
    assert AnswerSettings.of(own) == AnswerSettings(9, ("!",), temperature=0.5, top_p=0.7, top_k=50)
    for stated, message in (
        ({"num_beams": 2}, "cannot hold num_beams"),
        ({"max_new_tokens": 0}, "has the max_new_tokens 0"),
        ({"stop_strings": [""]}, "has the stop_strings"),
        ("short", "must be an object"),
    ):
        with pytest.raises(UserError, match=message):
            with_row_keys(keys, stated, "The column")


def test_a_chat_never_prints_its_stop_string(tokenizer, capsys):
    for stop_strings, shown in ((["two th"], "one "), (["never"], "one two three"), ([], "one two three")):
        chatting._printed(tokenizer.encode("one two three"), chatting._Streamer(tokenizer, True, stop_strings))
        assert capsys.readouterr().out == f"Assistant: {shown}\n"


@pytest.mark.ranks
def test_rows_with_different_keys_share_their_video(tiny, media, dataset, tmp_path):
    folder = tiny("qwen3_5")
    model = reference.load(folder)
    row = chat("<video>What happens?", "Noise.", videos=["long.mp4"])
    whole, _ = answers.greedy(model, folder, row, media)
    penalised, _ = answers.greedy(model, folder, row, media, repetition_penalty=3.0)
    text = answers.text(folder, whole)
    stop = next(letter for letter in text[3:] if letter.isascii() and letter not in text[:3])
    length = next(length for length in range(len(whole)) if stop in answers.text(folder, whole[:length]))
    own_keys = [{}, {"max_new_tokens": 2}, {"stop_strings": stop}, {"repetition_penalty": 3.0}, {"do_sample": True}]
    rows = [row | {"generation_keys": keys} for keys in own_keys]
    keys = dataset(rows) | {"model_name_or_path": folder}
    found = predict(2, tmp_path / "own", watchers.cached_bytes, sequence_parallel_size=2, **keys)
    assert found.tokens[:4] == [whole, whole[:2], whole[:length], penalised]
    assert found.lines[2]["predict"] == text.partition(stop)[0]
    assert found.lines[2]["label"] == "Noise."

    rows[1]["generation_keys"] = {"max_new_tokens": 3}
    with pytest.raises(UserError, match="the column generation_keys changed"):
        predict(1, tmp_path / "own", **keys | dataset(rows))

    keys |= dataset([row] * 5) | {"do_sample": True, "sequence_parallel_size": 2}
    alike = predict(2, tmp_path / "alike", watchers.cached_bytes, **keys)
    assert found.tokens[4] == alike.tokens[4] != whole
    assert found.watched == alike.watched and len(found.watched[0]) == 1


def test_answers_from_before_stop_strings_are_kept(tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | {"model_name_or_path": tiny("qwen2")}
    lines = commands.predict(tmp_path / "out", **keys).lines
    journal = tmp_path / "out/mmsp_answers.jsonl"
    first, *rest = journal.read_text().splitlines(keepends=True)
    header = json.loads(first)
    del header["settings"]["stop_strings"], header["settings"]["the column generation_keys"]
    journal.write_text("".join([json.dumps(header), "\n", *rest]))
    again = commands.predict(tmp_path / "out", **keys)
    assert again.lines == lines and again.watched is None
    with pytest.raises(UserError, match="stop_strings changed"):
        commands.predict(tmp_path / "out", stop_strings=".", **keys)
