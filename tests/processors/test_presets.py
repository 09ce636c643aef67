"""Made-up rows in the shapes of published datasets, in the folders to which their downloads unpack."""

import json
import re
import shutil

import pytest

from mmsp_processors.errors import DataError
from mmsp_processors.formats import presets
from mmsp_processors.formats.catalogue import find_dataset
from mmsp_processors.formats.readers import realise
from support.data import chat

VIDEO_MME = {"video_id": "001", "duration": "short", "domain": "Film", "task_type": "OCR", "videoID": "x.y"}
VIDEO_MME |= {"question": "Q?", "options": ["A. Red.", "B. Blue."], "answer": "B"}
LONGVIDEOBENCH = {"video_path": "x.mp4", "subtitle_path": "x_en.json", "starting_timestamp_for_subtitles": 0}
LONGVIDEOBENCH |= {"question": "Q?", "duration_group": 15, "question_category": "S2A"}
MLVU = {"video": "x.mp4", "duration": 7, "question": "Q?", "question_type": "findNeedle"}
MLVU |= {"candidates": ["Red", "Blue", "Red"], "answer": "Red"}
LVBENCH = {"uid": 1, "question": "Q?\n(A) Red\n(B) Blue", "answer": "A", "question_type": ["reasoning"]}
VIDEO_R1 = {"problem": "Q?", "data_type": "video", "problem_type": "multiple choice", "options": ["A. Red", "B. Blue"]}
VIDEO_R1 |= {"process": "<think>Hm.</think>", "solution": "<answer>A</answer>", "path": "./STAR/x.mp4"}
REASON = {"problem": "Q?\nA. Red\nB. Blue", "data_type": "video", "problem_type": "goal", "videos": "x.mp4"}
REASON |= {"reasoning": "Hm.", "answer": "<answer>A</answer>"}
LLAVA = {"id": "x", "data_source": "0_30_s", "video": "x.mp4"}
LLAVA |= {"conversations": [{"from": "human", "value": "<image>\nQ?"}, {"from": "gpt", "value": "So."}]}
ACTIVITYNET = {"v_x": {"duration": 7, "timestamps": [[0.83, 5], [1, 2]], "sentences": [" She sits.", "He runs."]}}
TIME_R1 = {"video": "./x.mp4", "duration": 3, "timestamp": [0.5, 2], "sentence": "She sits. ", "qid": "my|x"}
TIME_R1 |= {"video_start": 39.0, "video_end": 42.0, "difficulty": 50.0, "pred": [0, 1]}
LETTERS = "Q?\nA. Red\nB. Blue\nAnswer with the option's letter from the given choices directly.\n]"
# For each case: the preset, the file's content, where the video lies, the end of the prompt, and the label.
CASES = [
    (
        "time_r1",
        [TIME_R1],
        "x.mp4",
        'event "she sits" in the video, determine',
        "<answer>0.50 to 2.00</answer>",
    ),
    ("video_mme", [VIDEO_MME], "../data/x.y.mkv", "option.\nQ?\nA. Red.\nB. Blue.\n\nAnswer with the option's", "B"),
    (
        "longvideobench",
        [LONGVIDEOBENCH | {"candidates": ["Red", "Blue"], "correct_choice": 1}],
        "videos/x.mp4",
        LETTERS,
        "B",
    ),
    (
        "longvideobench",
        [
            LONGVIDEOBENCH
            | {"option0": "Red", "option1": "Blue", "option2": "N/A", "option3": "N/A", "option4": None}
            | {"correct_choice": 0}
        ],
        "videos/x.mp4",
        LETTERS,
        "A",
    ),
    ("mlvu", [MLVU], "../video/2_needle/x.mp4", "Question: Q?\nOptions:\n(A) Red\n(B) Blue\n(C) Red\nOnly give", "C"),
    (
        "mlvu_lmms_eval",
        [
            {
                "video_name": "x.mp4",
                "question": "Q?\n(A) Red\n(B) Blue",
                "candidates": ["Red", "Blue"],
                "answer": "B",
                "task_type": "ego",
            }
        ],
        "../x.mp4",
        "(B) Blue\nOnly give the best option.\nBest option: (]",
        "B",
    ),
    (
        "lvbench",
        {"key": "x", "qa": [LVBENCH]},
        "videos/x.webm",
        "Blue\nAnswer the question with the option letter]",
        "A",
    ),
    (
        "charades_sta",
        "\ufeffx 0.0 6.9##she sits.\r\n\r\n",
        "Charades_v1_480/x.mp4",
        "the textual sentence: she sits.. Please return its start time and end time.]",
        "The event happens in the 0.0 - 6.9 seconds.",
    ),
    (
        "charades_sta",
        [{"video": "x.mp4", "caption": "she sits", "timestamp": [24.296875, 30]}],
        "x.mp4",
        "sentence: she sits. Please",
        "The event happens in the 24.3 - 30.0 seconds.",
    ),
    (
        "activitynet_captions",
        ACTIVITYNET,
        "v1-3/train_val/v_x.mkv",
        "'She sits.', d",
        "The event happens in 0.83 - 5.0 seconds.",
    ),
    (
        "video_r1",
        [VIDEO_R1],
        "STAR/x.mp4",
        "Q?Options:\nA. Red\nB. Blue\n\nPlease",
        "<think>Hm.</think>\n<answer>A</answer>",
    ),
    (
        "longvideo_reason",
        [REASON],
        "x.mp4",
        "\n\n Question: Q?\nA. Red\nB. Blue]",
        "<think>Hm.</think>\n<answer>A</answer>",
    ),
    ("llava_video", [LLAVA], "x.mp4", "<|vision_end|>\nQ?]", "So."),
]


@pytest.fixture
def download(tmp_path, media):
    """`download(content, video)` writes a file of rows and a video relative to it, and returns the file's name."""

    def write(content, video="x.mp4"):
        folder = tmp_path / "download/rows"
        for path in (folder / "subtitles/x_en.json", folder / video):
            path.parent.mkdir(parents=True, exist_ok=True)
        (folder / "subtitles/x_en.json").write_text("[]")
        shutil.copy(media / "three.mp4", folder / video)
        name = "test.txt" if isinstance(content, str) else "test.json"
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return f"download/rows/{name}"

    return write


@pytest.mark.parametrize(("preset", "content", "video", "prompt", "label"), CASES, ids=[case[0] for case in CASES])
def test_a_published_file_is_read_without_an_entry(build, download, tmp_path, preset, content, video, prompt, label):
    name = download(content, video)
    built = build(name)
    assert not built.reasons
    assert prompt in built.texts[0] and built.supervised[0] == f"{label}<|im_end|>\n"
    assert built.media[0].sources == (str((tmp_path / "download/rows" / video).resolve()),)
    recognition, *others = built.report["notices"]
    assert f"with the preset {preset} (" in recognition and len(others) == (preset == "llava_video")

    dataset = find_dataset(name, tmp_path)
    assert set(dataset.score_by) <= realise(next(dataset.rows())).keys()


def test_every_preset_has_a_case():
    assert {case[0] for case in CASES} == presets.built_in().keys()


def test_grounding_files_give_one_row_for_each_sentence(build, download, tmp_path):
    rows = [realise(row) for _, row in find_dataset(download(ACTIVITYNET), tmp_path).rows_at([1])]
    assert rows == [{"video_id": "v_x", "start": 1, "end": 2, "sentence": "He runs.", "duration": 7}]

    built = build(download("x 1 2 no marks\nx 3 4##fine ## too\nx 6.5 5##backwards\n"))
    assert "sentence: fine ## too." in built.texts[0]
    assert "VIDEO START END##SENTENCE" in built.reasons[0]
    assert built.reasons[1] == "it ends at 5 s, before its start at 6.5 s"


def test_rows_that_differ_from_the_first(build, download):
    open_ended = {name: value for name, value in MLVU.items() if name != "candidates"}
    built = build(download([MLVU | {"answer": "A red square"}, open_ended]))
    assert built.reasons == ["its answer, A red square, is none of its candidates"]
    assert "Carefully" not in built.texts[0] and "<|vision_end|>Q?]\n[assistant\nRed]" in built.texts[0]

    picture = VIDEO_R1 | {"data_type": "image", "path": "./small.jpg", "problem_type": "OCR", "process": None}
    built = build(download([picture]))
    assert built.media[0].kind == "image" and built.supervised == ["<answer>A</answer><|im_end|>\n"]

    unlabelled = LONGVIDEOBENCH | {"candidates": ["Red", "Blue"]}
    assert build(download([unlabelled]), kind="question").supervised == [""]


def test_a_missing_video_says_where_it_was_looked_for(build, download):
    (reason,) = build(download([VIDEO_MME], "../data/other.mp4")).reasons
    assert re.search(r"x\.y\.mp4 is not in .*download/data.* extensions \.mp4, \.MP4, \.mkv; set media_dir", reason)


def test_files_that_were_read_before_keep_their_tokens_and_their_stamp(download, tmp_path):
    converted = VIDEO_MME | chat("<video>My own prompt", "B", videos=["x.mp4"])
    for rows, preset in (([LLAVA], "llava_video"), ([converted], None)):
        dataset = find_dataset(download(rows), tmp_path)
        assert dataset.preset == preset
        assert dataset.stamp()[0] == {"name": dataset.name, "described": False, "file_name": dataset.file_name}


def test_an_entry_overrides_its_preset(build, download, tmp_path):
    name = download([VIDEO_MME | {"long_answer": "Blue"}], "data/x.y.mp4")
    entry = {"preset": "Video-MME", "templates": {"prompt": "<video>{{ question }}"}, "score_by": []}
    built = build(name, entry | {"columns": {"response": "long_answer"}})
    assert "<|vision_end|>Q?]\n[assistant\nBlue]" in built.texts[0]
    dataset = find_dataset("rows", tmp_path)
    assert (dataset.eval_metrics, dataset.score_by) == (("choice_accuracy",), ())

    assert "would not see its options" in build(name, entry).reasons[0]
    assert '"preset": "video_mme"' in build(name, {"preset": None}).reasons[0]
    assert build(name, {"num_samples": 3}).report["kept"] == 1


def test_a_copied_preset_counts_by_its_content(build, download, tmp_path):
    name = download([MLVU])
    copy = shutil.copy(presets.FOLDER / "mlvu.yaml", tmp_path / "mine.yaml")
    texts = build(name, {"preset": "mlvu"}).texts
    stamp = find_dataset("rows", tmp_path).stamp()
    assert build(name, {"preset": "mine.yaml"}).texts == texts and find_dataset("rows", tmp_path).stamp() == stamp

    copy.write_text(copy.read_text().replace("Only give", "Give"), encoding="utf-8-sig", newline="\r\n")
    assert build(name, {"preset": "mine.yaml"}).texts == [texts[0].replace("Only give", "Give")]
    assert find_dataset("rows", tmp_path).stamp() != stamp

    copy.write_text("templates: [")
    for preset, message in (("mine.yaml", "mine.yaml is not valid YAML"), ("mvlu", "Did you mean mlvu")):
        with pytest.raises(DataError, match=message):
            build(name, {"preset": preset})
