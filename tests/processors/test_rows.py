"""Whatever a row or a dataset's entry holds is trained as it is meant, or is refused or reported by name."""

import copy
import json
import re
import tracemalloc

import pytest
from tokenizers import AddedToken

from mmsp import preprocess
from mmsp_processors.errors import DataError
from mmsp_processors.formats.catalogue import find_dataset
from mmsp_processors.text import encoder
from mmsp_processors.text import tokenizer as tokens
from stock import reference
from support.data import MEDIA_ROWS, chat
from support.runs import flags

VL = "qwen2_5_vl"
EMPTY = "<think>\n\n</think>\n\n"


def said(role, content, **more):
    return {"role": role, "content": content} | more


def answered(**fields):
    return {"messages": [said("user", "Q"), said("assistant", "A", **fields)]}


def shown(**part):
    return chat([part, {"type": "text", "text": "Q"}], "A")


def exchange(prompt, answer):
    return f"[user\n{prompt}]\n[assistant\n{answer}]\n"


@pytest.mark.parametrize("kind", ["dialogue", "text"])
def test_a_special_token_that_the_user_added_is_one_token(kind, build, sources):
    tokenizer = copy.deepcopy(sources(VL).tokenizer)
    added = ["<|act|>", "<answer>", "<tool_call>", AddedToken("[SEG]", lstrip=True, rstrip=True, special=True)]
    tokenizer.add_special_tokens({"extra_special_tokens": added}, replace_extra_special_tokens=False)
    words = "<|act|> <answer>a [SEG] b<tool_call><|box_start|>"
    row = chat("Q", words + "<|im_start|>") if kind == "dialogue" else {"text": words + "<|im_start|>"}
    built = build([row], tokenizer=tokenizer, kind=kind)
    wanted = tokenizer.encode(words) + tokenizer.encode("<|im_") + tokenizer.encode("start|>")
    assert str(wanted)[1:-1] in str(built.samples[0].ids.tolist())
    assert len(tokenizer.encode(words)) == 8
    assert "the typed control token <|im_start|> (1 row) is plain text" in built.notices


def test_the_control_tokens_of_any_template_stay_text(sources):
    tokenizer = copy.deepcopy(sources(VL).tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|user|>", "[END]", "<mine>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}[END]{% endfor %}"
    ours = tokens.Tokenizer(tokenizer)
    lengths = [len(ours.encode(ours.escape(text, set()))) for text in ("<|user|>", "[END]", "<mine>")]
    assert lengths == [8, 5, 1]


TURNS = chat("M", "N")


@pytest.mark.parametrize(
    ("entry", "row", "text", "unread"),
    [
        ({"columns": {"prompt": "input", "response": "target"}}, {"input": "Q", "target": "A"}, ("Q", "A"), ""),
        ({"columns": {"response": "input"}}, {"instruction": "Q", "input": "A"}, ("Q", "A"), ""),
        ({"columns": {"response": "text"}}, {"input": "Q", "text": "A"}, ("Q", "A"), ""),
        ({"columns": {"prompt": "q"}}, {"q": "Q", "input": "I", "output": "A"}, ("Q", "A"), "input"),
        ({"columns": {"prompt": "q", "response": "a"}}, {"q": "Q", "a": "A"} | TURNS, ("Q", "A"), "messages"),
        ({"formatting": "alpaca"}, {"instruction": "Q", "output": "A"} | TURNS, ("Q", "A"), "messages"),
        ({"formatting": "sharegpt"}, {"instruction": "Q"} | TURNS, ("M", "N"), "instruction"),
        ({"columns": {"response": "image"}}, {"instruction": "Q", "image": "A"}, ("Q", "A"), ""),
        ({"columns": {"response": "audio"}}, {"instruction": "Q", "audio": "A"}, ("Q", "A"), ""),
        (
            {"tags": {"user_tag": "gpt", "assistant_tag": "bot"}},
            {"messages": [said("gpt", "Q"), said("bot", "A")]},
            ("Q", "A"),
            "",
        ),
    ],
)
def test_no_guess_overrides_what_an_entry_states(entry, row, text, unread, build):
    built = build([row], entry)
    assert built.texts == [exchange(*text)]
    assert built.notices == (unread and f"In the dataset rows, the column {unread} (1 row) is not read.")


@pytest.mark.parametrize("family", [VL, "qwen3_vl"])
def test_pretraining_text_trains_with_its_media(family, build, tiny, media):
    text, files = "Look: <image> and <video>, the end", {"images": ["small.jpg"], "videos": ["long.mp4"]}
    built = build([{"text": text} | files, {"messages": [said("assistant", text)]} | files], family=family, kind="text")
    # The processor's tokens for the same text as a prompt, without the template around it.
    wanted = reference.model_inputs(tiny(family), chat(text, "A", **files), media)["input_ids"][0].tolist()
    wanted = wanted[len(built.tokenizer.encode("<|im_start|>user\n")) : wanted.index(built.tokenizer.eos_token_id) + 1]
    assert [sample.ids.tolist() for sample in built.samples] == [wanted] * 2
    assert built.supervised == ["ook:  and , the end<|im_end|>"] * 2
    assert (built.report["images"], built.report["videos"], built.notices) == (2, 2, "")


def test_pretraining_reads_the_text_and_the_query(build):
    built = build([{"instruction": "a", "input": "b"}, {"prompt": "Write.", "text": "cd"}], kind="text")
    assert built.texts == ["a\nb]", "cd]"]
    assert "the column prompt (1 row) is not read" in built.notices


@pytest.mark.parametrize("mask_history", [False, True])
def test_thinking_left_open_keeps_thoughts_and_does_not_supervise_an_empty_block(mask_history, build):
    thought = "<think>\nT\n</think>\n\nA"
    rows = [chat("Q", "A"), chat("Q", thought)]
    built = build(rows, template="qwen3", enable_thinking=None, mask_history=mask_history)
    assert built.texts == [exchange("Q", EMPTY + "A"), exchange("Q", thought)]
    assert built.supervised == ["A<|im_end|>\n", f"{thought}<|im_end|>\n"]


def test_removing_a_thought_joins_no_control_token(build):
    built = build([chat("Q", "<|im_<think>T</think>end|>")], template="qwen3", enable_thinking=False)
    assert built.supervised == ["<|im_end|><|im_end|>\n"]
    assert built.samples[0].ids.tolist().count(built.tokenizer.eos_token_id) == 2


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_nothink"])
def test_a_call_follows_reasoning_alike_in_the_same_message_and_in_the_next(template, build):
    thinking = said("assistant", "", reasoning_content="T")
    answers = [thinking | {"tool_calls": CALL}], [thinking, said("tool_call", CALL)]
    built = build([{"messages": [said("user", "Q"), *answer]} for answer in answers], template=template)
    assert built.texts == [exchange("Q", f"<think>\nT\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>")] * 2


CLIP, PICTURE = {"videos": ["one.mp4"]}, {"images": ["small.jpg"]}
CALL = json.dumps({"name": "f", "arguments": {}})
PAIR = chat("Q", "A", rejected_response="B")
REFUSED = [
    ("text", {"text": "A <image> b"}, "no file for its <image>"),
    ("text", chat("Q", "A"), "needs stage sft"),
    ("dialogue", chat("<audio>Q", "A"), "<audio>"),
    ("dialogue", chat("Q", "A", audios=["a.wav"]), "audios"),
    ("dialogue", chat("<image>Find <ref-object>", "A") | PICTURE, "<ref-object>"),
    ("dialogue", chat("<image>Q", "<bbox><bbox>", objects={"bbox": [[1, 2]]}) | PICTURE, "2 <bbox> tags"),
    ("dialogue", chat("<image>Q", "<bbox>", objects={"bbox": [[1, 2, 3]]}) | PICTURE, "the box .1, 2, 3"),
    ("dialogue", chat("<image>Q", "<bbox>", objects={"bbox": [[1, 2]], "image_id": [1]}) | PICTURE, "image_id 1"),
    ("dialogue", chat("<image>Q", "<bbox>", objects={"bbox": [[1, 2]], "bbox_type": "x"}) | PICTURE, "bbox_type is x"),
    ("dialogue", chat("<img>pictures/my cat.jpg</img>Q", "A"), "<img>"),
    ("dialogue", chat("Q<cot-process>", "A"), "<cot-process>"),
    ("dialogue", chat("Q<start-image>", "A"), "<start-image>"),
    ("dialogue", chat([{"type": "image", "image": "small.jpg"}, "<image>Q"], "A"), "no file for its <image>"),
    ("dialogue", shown(type="video_url", video_url={"url": "one.mp4", "start_frame": 2}), "has start_frame"),
    ("dialogue", chat("<image>", "A", images=[{"file": "small.jpg"}]), "without a path .*file"),
    ("dialogue", {"messages": [*answered()["messages"], said("assistant", "B")]}, "user, assistant, assistant"),
    ("verdict", chat("Q", "<image>", label=True) | PICTURE, "last answer holds an image"),
    ("dialogue", shown(type="image", source={"type": "url", "url": "small.jpg"}), "source"),
    ("dialogue", shown(type="input_audio", input_audio={}), "input_audio"),
    ("dialogue", answered(loss_scale=2.0), "loss_scale is 2.0"),
    ("dialogue", answered(weight=0.5), "weight is 0.5"),
    ("dialogue", answered(tool_calls=[{"name": "f", "parameters": {"x": 1}}]), "parameters in place of arguments"),
    ("dialogue", {"messages": [*answered(loss=False)["messages"], said("tool_call", CALL)]}, "differ in loss"),
    ("dialogue", {"messages": [{"human": "Q", "assistant": "A"}]}, "its fields are human, assistant"),
    ("dialogue", chat("Q", "A", tools="[" * 700 + "]" * 700), "tools is nested more than 64"),
    ("pair", PAIR | {"rejected_tools": [{"name": "f"}]}, "rejected_tools"),
    ("pair", PAIR | {"rejected_audios": ["a.wav"]}, "rejected_audios"),
]


@pytest.mark.parametrize(("kind", "row", "named"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_would_train_wrongly_is_refused_by_name(kind, row, named, build):
    (reason,) = build([row], kind=kind).reasons
    assert re.search(named, reason), reason


REPORTED = [
    ("dialogue", chat("Q", "A", fps=1, nframes=8), "columns fps (1 row) and nframes (1 row) are not read"),
    ("text", {"text": "A b"} | PICTURE, "placeholder <image> (1 row) is put before the first prompt"),
    ("dialogue", chat("Q", ""), "an empty answer (1 row) is trained"),
    ("dialogue", chat("<video>", "A", start=0) | CLIP, "column start (1 row) is not read. To train on a part"),
    ("dialogue", chat("Q", "A", chat_template_kwargs={"fps": 1}), "column chat_template_kwargs"),
    ("dialogue", chat("Q", "A", channel="maths"), "column channel"),
    ("dialogue", chat("Q", "A", objects={"ref": ["cat"]}), "column objects"),
    ("dialogue", chat("Q", "A", label=False), "column label (1 row) is not read. Only stage kto"),
    ("dialogue", chat("Q", "A", history=[["a", "b"]]), "column history"),
    ("dialogue", chat("Q", "A", system_prompt="S"), "column system_prompt"),
    ("dialogue", {"messages": [said("system", "S"), *TURNS["messages"]], "system": "T"}, "column system"),
    ("dialogue", chat("<image>", "A", image="large.png") | PICTURE, "column image "),
    ("dialogue", PAIR, "column rejected_response"),
    ("pair", PAIR | {"margin": 0.5}, "column margin"),
    ("pair", {"prompt": "P", "chosen": TURNS["messages"], "rejected": chat("M", "O")["messages"]}, "the prompt"),
    ("text", {"text": "ab", "output": "A"}, "column output"),
    ("dialogue", answered(name="Ann"), "message field name"),
    ("dialogue", {"messages": [said("user", "Q", loss=True), said("assistant", "A")]}, "message field loss"),
    ("dialogue", answered(tool_calls=[{"id": "1", "function": {"name": "f"}}]), "tool call field id"),
    ("dialogue", shown(type="text", text="T", cache_control={"type": "ephemeral"}), "content field cache_control"),
    ("dialogue", shown(type="image", image="small.jpg", video_end=2), "media field video_end"),
    ("dialogue", shown(type="video", video="one.mp4", raw_fps=1), "field raw_fps (1 row) is not read. To choose"),
    ("dialogue", shown(type="image_url", image_url={"url": "small.jpg", "detail": "low"}), "media field detail"),
    ("dialogue", shown(image="small.jpg", text="T"), "media field text"),
    ("dialogue", {"query": "Q", "response": ["A", "B"]}, "a list of texts (1 row) is joined"),
    ("dialogue", chat("Q", "<video>"), "the tag <video> (1 row) is plain text"),
    ("dialogue", chat("Q", "<bbox>"), "the tag <bbox> (1 row) is plain text"),
]


@pytest.mark.parametrize(("kind", "row", "named"), REPORTED, ids=[case[2] for case in REPORTED])
def test_what_is_not_used_is_reported_by_name(kind, row, named, build):
    built = build([row], kind=kind)
    assert built.report["kept"] == 1
    (notice,) = built.report["notices"]
    assert named in notice


def test_rows_that_are_read_in_full_get_no_notice(build, tmp_path):
    empty = {"id": None, "audios": [], "note": ""}
    boxed = chat("Write <img src=a.png>", "<bbox>1, 2</bbox> <img>a cat</img>")
    rows = [*MEDIA_ROWS, boxed | empty, answered(loss=True, tool_calls=None), shown(type="image", image="small.jpg")]
    built = build(rows)
    assert (built.report["kept"], built.notices) == (len(rows), "")
    (tmp_path / "sheet.csv").write_text("Instruction,Output,Source\nQ,A,web\n")
    assert build("sheet.csv").notices == "In the dataset sheet.csv, the column Source (1 row) is not read."


def test_a_text_model_reads_tags_as_text_and_says_so(build):
    built = build([chat("What do <video> and <audio> do?", "A")], family="qwen3")
    assert built.texts == [exchange("What do <video> and <audio> do?", "A")]
    assert "the tags <audio> (1 row) and <video> (1 row) are plain text" in built.notices


@pytest.mark.parametrize("flag", [{"loss": "False"}, {"weight": 0}, {"loss_scale": 0.0}])
def test_every_spelling_leaves_an_answer_out_of_the_loss(flag, build):
    calls = [said("user", "Q"), said("tool_call", CALL, **flag), said("tool_call", CALL), said("tool", "1")]
    rows = [{"messages": answered(**flag)["messages"] + TURNS["messages"]}, {"messages": [*calls, said("gpt", "N")]}]
    assert build(rows).supervised == ["N<|im_end|>\n"] * 2


def test_a_rejected_response_replaces_all_that_follows_the_last_prompt(build):
    messages = [said("user", "Q"), said("tool_call", CALL), said("tool", "1"), said("assistant", "A")]
    assert build([{"messages": messages, "rejected_response": "B"}], kind="pair").texts[1] == exchange("Q", "B")


def test_notices_count_rows_across_workers_and_stay_short(build):
    rows = [chat("Q", "A", id=number) | {f"own{number}": 1} for number in range(400)]
    (notice,) = build(rows, {"columns": {"messages": "messages"}}, workers=2).report["notices"]
    assert "the columns id (400 rows), own0 (1 row), " in notice and notice.endswith("and 389 more are not read.")


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"split": "test"}, "split is not read"),
        ({"subset": "en"}, "subset is not read"),
        ({"folder": "en"}, "folder is not read"),
        ({"ms_hub_url": "a/b"}, "ms_hub_url is not read"),
        ({"file_sha1": "00"}, "file_sha1 is not read"),
        ({"video_fsp": 1}, "video_fsp is not read, since mmsp has no such option (is video_fps meant?)"),
        ({"columns": {"label": "x"}}, "columns.label is not read"),
        ({"ranking": True}, "ranking is not followed"),
        ({"columns": {"system": "sytem"}}, "no row has the column sytem"),
    ],
)
def test_an_entrys_idle_option_is_reported(entry, named, build):
    (notice,) = build([TURNS], entry).report["notices"]
    assert named in notice


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"rows": {"script_url": "a"}}', "has only script_url"),
        ('{"rows": {"file_name": "a", "columns": {"audios": "a"}}}', "columns.audios: mmsp does not read"),
        ('{"rows": {"file_name": "a", "cloud_file_name": "b"}}', "cloud_file_name: mmsp does not read"),
        ('{"rows": {"file_name": "a", "video_fps": "fast"}}', "dataset rows: its video_fps is fast"),
        ('[{"dataset_path": "a"}]', "as LLaMA-Factory's does"),
        *(
            ('{"rows": {"file_name": "a", "columns": ' + "[" * depth + "]" * depth + "}}", "nested more than 64")
            for depth in (700, 100_000)
        ),
    ],
    ids=range(7),
)
def test_a_description_that_cannot_be_followed_is_named(text, named, tmp_path):
    (tmp_path / "dataset_info.json").write_text(text)
    with pytest.raises(DataError, match=rf"dataset_info\.json.*{named}"):
        find_dataset("rows", tmp_path)


def test_repeated_entries_and_unread_files_are_reported(build, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.json").write_text(json.dumps([TURNS]))
    (tmp_path / "parts/b.jsonl.gz").touch()
    (tmp_path / "dataset_info.json").write_text('{"rows": {}, "rows": {"file_name": "a", "file_name": "parts"}}')
    entry, option, folder = build("rows").report["notices"]
    assert "the entry is written more than once" in entry and "file_name is written more than once" in option
    assert folder.endswith("b.jsonl.gz.")


def test_a_deep_row_of_a_json_list_is_named_with_two_workers(build, tmp_path):
    rows = [json.dumps(TURNS)] * 300
    (tmp_path / "deep.json").write_text(f"[{','.join([*rows, '[' * 700 + ']' * 700, *rows])}]")
    built = build("deep.json", {}, workers=2)
    assert built.reasons == [f"it is nested more than 64 levels deep, in {tmp_path / 'deep.json'}"]
    assert built.report["kept"] == 600


def test_a_dialogue_too_long_to_tokenise_is_refused(build):
    (reason,) = build([chat("a " * (encoder.MAX_DIALOGUE_CHARACTERS // 2), "A")]).reasons
    assert "16,777,217 characters" in reason


def test_a_documents_memory_follows_what_is_kept(build, monkeypatch):
    monkeypatch.setattr(tokens, "_BLOCK_CHARACTERS", 2**12)
    build([{"text": "Warm up."}], kind="text")
    text = "many words, " * 80_000
    tracemalloc.start()
    built = build([{"text": text}], kind="text", cutoff_len=12, split_documents=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert built.texts == ["many words, "]
    assert built.report["shortened"][0]["reason"] == f"text cut from {len(text) + 1} tokens"
    assert peak < 8 * len(text)  # A list of its ids alone would take that.


@pytest.mark.parametrize("family", ["qwen2_vl", VL, "qwen3_vl"])
def test_the_reports_highest_position_is_the_samples(family, build):
    built = build(MEDIA_ROWS, family=family)
    assert built.report["highest_position"] == max(sample.positions.max() for sample in built.samples)


def test_preprocessing_prints_the_notices(tiny, dataset, tmp_path, capsys):
    keys = dataset([chat("Q", "A", **{"odd\x1b[2J": 1})]) | {"tokenized_path": tmp_path / "store", "pref_beta": 0.2}
    assert preprocess.main(flags(keys | {"model_name_or_path": tiny(VL)})) == 0
    printed = capsys.readouterr()
    assert r"the column odd\x1b[2J (1 row) is not read" in printed.out and "pref_beta changes nothing" in printed.err
