"""Runs the real `lmms-eval` on the CPU, from the environment that LMMS_EVAL_ENVIRONMENT names.

pytest collects this file only if it is named. Nothing is downloaded: the models are tiny, and the tasks' data is local.
"""

import json
import os
import signal
import subprocess
import time
from functools import cache
from pathlib import Path

import pytest
from PIL import Image

from mmsp import api
from mmsp.distributed.launch import free_port
from mmsp_processors.media.synthetic import write_video
from support import commands
from support.data import chat, pictures, write_dataset
from support.predictions import read_lines

pytestmark = pytest.mark.ranks
ROOT = Path(__file__).parents[3]
ENVIRONMENT = ROOT / os.environ.get("LMMS_EVAL_ENVIRONMENT", "build/environments/lmms-eval")
TIMEOUT = 500
# They differ from mmsp's defaults and from lmms-eval's, so the answers show whether a model has brought them along.
TRAINED = {
    "video_fps": 3,
    "video_maxlen": 2048,
    "video_max_pixels": 4096,
    "cutoff_len": 32768,
    "default_system": "Look.",
}
CLIPS = ("awkward", "variable", "three", "awkward", "full_hd", "variable")
STOP_STRINGS = list("abcdefghijklmnopqrstuvwxyz")

FUNCTIONS = """
import os

from PIL import Image


def clip(doc):
    return os.path.join(os.environ["HF_HOME"], "videomme/data", doc["videoID"] + ".mp4")


def visuals(doc):
    return [clip(doc)]


def messages(doc):
    picture = {"type": "image", "url": Image.new("RGB", (70, 90), "teal")}
    video = {"type": "video", "url": clip(doc), "start_time": 0.1, "end_time": 2.5}
    return [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [picture, {"type": "text", "text": "What is this?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Teal."}]},
        {"role": "user", "content": [video, {"type": "text", "text": doc["question"]}]},
    ]
"""
OWN_TASK = """
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: answer
doc_to_visual: !function functions.visuals
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


class Benchmark:
    """A folder of clips and tasks, and the `lmms-eval` command that reads them."""

    def __init__(self, folder):
        self.folder = folder
        self.clips = folder / "home/videomme/data"  # lmms-eval's own code for Video-MME looks here.
        self.tasks = folder / "tasks"
        self.clips.mkdir(parents=True)
        self.tasks.mkdir()
        self._write_clips()
        self._write_tasks()

    def _write_clips(self):
        write_video(self.clips / "awkward.mp4", pictures(137, seed=1), rate=13)
        ticks = [*range(20), *range(20, 140, 8)]
        write_video(self.clips / "variable.mp4", pictures(len(ticks), 84, 56, seed=2), rate=20, ticks=ticks)
        write_video(self.clips / "three.mp4", pictures(3, seed=3))
        write_video(
            self.clips / "full_hd.mp4", pictures(9, 1080, 1920, seed=4), rate=3, options={"preset": "ultrafast"}
        )
        write_video(self.clips / "long.mp4", pictures(2101, 32, 32, seed=5), rate=3)

    def _write_tasks(self):
        (videomme,) = ENVIRONMENT.glob("lib/*/site-packages/lmms_eval/tasks/videomme/videomme.yaml")
        (self.tasks / "functions.py").write_text(FUNCTIONS)
        self._write_task("local_videomme", CLIPS, f"include: {videomme}")
        stops = json.dumps({"max_new_tokens": 24, "until": STOP_STRINGS})
        self._write_task("stops", CLIPS, f"{OWN_TASK}generation_kwargs: {stops}")
        sampling = "generation_kwargs: {max_new_tokens: 6, temperature: 0.8, top_p: 0.9}"
        self._write_task("dialogue", CLIPS[:2], f"{OWN_TASK}doc_to_messages: !function functions.messages\n{sampling}")
        self._write_task("long", ["long", "long"], f"{OWN_TASK}generation_kwargs: {{max_new_tokens: 8}}")
        self._write_task("slow", CLIPS * 2, f"{OWN_TASK}generation_kwargs: {{max_new_tokens: 100}}")
        self._write_task("plain", ["awkward", "variable"], f"{OWN_TASK}generation_kwargs: {{max_new_tokens: 4}}")
        self._write_task("beams", ["three"], f"{OWN_TASK}generation_kwargs: {{num_beams: 4}}")
        self._write_task("rounds", ["three"], OWN_TASK.replace("generate_until", "generate_until_multi_round"))
        self._write_task("missing", ["three", "gone"], OWN_TASK)

    def _write_task(self, name, clips, definition):
        data = self.tasks / f"{name}.jsonl"
        data.write_text("".join(json.dumps(_document(number, clip)) + "\n" for number, clip in enumerate(clips)))
        source = f"dataset_path: json\ndataset_kwargs: {{data_files: {{test: {data}}}}}"
        (self.tasks / f"{name}.yaml").write_text(f"task: {name}\n{source}\n{definition}\n")

    def start(self, output, tasks, model="mmsp", launcher=(), **model_args):
        """Starts the command. What it prints goes to `log.txt` in the folder `output`."""
        program = [*launcher, "-m", "lmms_eval"] if launcher else [ENVIRONMENT / "bin/lmms-eval"]
        listed = ",".join(f"{name}={value}" for name, value in model_args.items())
        arguments = [*program, "--model", model, "--model_args", listed, "--tasks", tasks]
        arguments += ["--include_path", self.tasks, "--log_samples", "--output_path", output]
        variables = {"HF_HOME": str(self.folder / "home"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        output.mkdir()
        with (output / "log.txt").open("w") as log:
            return subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | variables, cwd=self.folder)

    def run(self, output, tasks, **arguments):
        """Returns the command's exit status and all that it has printed."""
        return _ended(self.start(output, tasks, **arguments), output)

    def samples(self, output, tasks, **arguments):
        """Returns lmms-eval's own record of each document, by task."""
        status, log = self.run(output, tasks, **arguments)
        assert status == 0 and "Traceback" not in log, log
        return {task: _logged_samples(output, task) for task in tasks.split(",")}

    def rows(self, samples, clips, **generation_keys):
        """Returns rows for `mmsp predict` that ask what lmms-eval says it has asked."""
        rows = []
        for sample, clip in zip(samples, clips, strict=True):
            videos = [str(self.clips / f"{clip}.mp4")]
            rows.append(chat("<video>" + sample["input"], videos=videos, generation_keys=generation_keys))
        return rows


def _document(number, clip):
    question = {"question": f"What comes at place {number}?", "options": ["A. Red.", "B. Blue."], "answer": "A"}
    kind = {"duration": "short", "domain": "Knowledge", "sub_category": "Astronomy", "task_type": "Counting Problem"}
    return {"videoID": clip, "question_id": str(number), **question, **kind}


def _ended(process, output):
    try:
        return process.wait(TIMEOUT), (output / "log.txt").read_text()
    finally:
        process.kill()


def _logged_samples(output, task):
    (file,) = output.glob(f"*/*_samples_{task}.jsonl")
    return sorted(read_lines(file), key=lambda sample: sample["doc_id"])


def assert_as_predicted(samples, task, answers, model, rows):
    """Compares with `mmsp predict` the texts that lmms-eval has scored, and the inputs and tokens in `answers`."""
    folder = answers.parent / task
    keys = write_dataset(folder / "data", rows, name=task, boxes="as_typed")
    expected = api.predict(model_name_or_path=model, predict_dir=folder, **keys).answers
    (journal,) = _journals(answers)
    assert _digest_of_inputs(journal, task) == _digest_of_inputs(folder / journal.name, task)
    assert [sample["filtered_resps"].strip() for sample in samples] == [line["predict"].strip() for line in expected]
    (file,) = answers.glob("*/generated_predictions.jsonl")
    tokens = [line["tokens"] for line in read_lines(file) if line["dataset"] == task]
    assert tokens == [line["tokens"] for line in expected]
    return expected


def _journals(answers):
    return list(answers.glob("*/mmsp_answers.jsonl"))


def _digest_of_inputs(journal, task):
    """Returns the digest of the ids of the task's prompts, and of their frames with their sizes and times."""
    return read_lines(journal)[0]["settings"]["the data or its preprocessing"][task]


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    assert (ENVIRONMENT / "bin/lmms-eval").exists(), f"{ENVIRONMENT} holds no lmms-eval. Run: make serving"
    return Benchmark(tmp_path_factory.mktemp("benchmark"))


@pytest.fixture(scope="module")
def trained(tiny, benchmark, tmp_path_factory):
    """`trained(family)` is a folder with a LoRA `run` on that tiny model, and its `export`."""

    @cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(f"trained_{family}")
        rows = [chat("<video>What is it?", "Noise.", videos=[str(benchmark.clips / "awkward.mp4")])]
        keys = write_dataset(folder / "data", rows) | TRAINED | {"max_steps": 1, "learning_rate": 0.01}
        commands.train(folder / "run", model_name_or_path=tiny(family), finetuning_type="lora", **keys)
        commands.export(folder / "export", output_dir=folder / "run")
        return folder

    return folder_of


@pytest.mark.parametrize(
    ("family", "result", "ranks"),
    [("qwen2_5_vl", "export", 1), ("qwen3_vl", "run", 1), ("qwen3_5", "export", 2), ("qwen3_5_moe", "export", 1)],
)
def test_the_answers_are_those_of_predict(family, result, ranks, benchmark, trained, tmp_path):
    model = trained(family) / result
    answers = tmp_path / "answers"
    model_args = {"pretrained": model, "sequence_parallel_size": ranks, "predict_dir": answers}
    samples = benchmark.samples(tmp_path / "out", "local_videomme,stops,dialogue,long", **model_args)
    assert (tmp_path / "out/log.txt").read_text().count("mmsp: Answering 16 rows") == 1

    rows = benchmark.rows(samples["local_videomme"], CLIPS, max_new_tokens=16)
    lines = assert_as_predicted(samples["local_videomme"], "local_videomme", answers, model, rows)
    assert len({tuple(line["tokens"]) for line in lines}) > 1
    assert all("A. Red." in sample["input"] for sample in samples["local_videomme"])

    rows = benchmark.rows(samples["stops"], CLIPS, max_new_tokens=24, stop_strings=STOP_STRINGS)
    lines = assert_as_predicted(samples["stops"], "stops", answers, model, rows)
    assert any(len(line["tokens"]) < 24 for line in lines)
    assert all(set(sample["filtered_resps"]).isdisjoint(STOP_STRINGS) for sample in samples["stops"])

    rows = benchmark.rows(samples["long"], ["long", "long"], max_new_tokens=8)
    assert_as_predicted(samples["long"], "long", answers, model, rows)
    shares = api.shard_sample(api.load_config(model_name_or_path=model, dataset=[rows[0] | {"response": "."}]))
    assert sum(len(frame_pairs) for _, frame_pairs in shares[0].media) == 1024

    (picture,) = (answers / "media").iterdir()
    assert Image.open(picture).tobytes() == Image.new("RGB", (70, 90), "teal").tobytes()
    rows = []
    for sample, clip in zip(samples["dialogue"], CLIPS, strict=False):
        row = chat("<image>What is this?", "Teal.", "<video>" + sample["input"])
        row["messages"].insert(0, {"role": "system", "content": "Be brief."})
        row |= {"images": [str(picture)], "videos": [str(benchmark.clips / f"{clip}.mp4")]}
        row |= {"video_start": 0.1, "video_end": 2.5}
        rows.append(row | {"generation_keys": {"max_new_tokens": 6, "temperature": 0.8, "top_p": 0.9, "top_k": 0}})
    assert_as_predicted(samples["dialogue"], "dialogue", answers, model, rows)


def test_an_interrupted_run_goes_on_with_other_ranks(benchmark, trained, tmp_path):
    model = trained("qwen3_vl") / "export"
    answers = tmp_path / "answers"
    model_args = {"pretrained": model, "predict_dir": answers, "generation_batch_size": 1}
    process = benchmark.start(tmp_path / "first", "slow", sequence_parallel_size=2, **model_args)
    while process.poll() is None and not any(file.read_text().count("\n") > 1 for file in _journals(answers)):
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    status, log = _ended(process, tmp_path / "first")
    assert status == 128 + signal.SIGTERM and "goes on from there" in log and "Traceback" not in log, log
    (journal,) = _journals(answers)
    kept = len(read_lines(journal)) - 1
    assert 0 < kept < 12

    samples = benchmark.samples(tmp_path / "second", "slow", **model_args)["slow"]
    assert f"mmsp: {kept} of them were answered before" in (tmp_path / "second/log.txt").read_text()
    assert len(read_lines(journal)) - 1 == 12
    assert_as_predicted(samples, "slow", answers, model, benchmark.rows(samples, CLIPS * 2, max_new_tokens=100))


@pytest.mark.parametrize(
    ("tasks", "model_args", "message"),
    [
        ("plain", {"max_frames": 8}, "max_frames"),
        ("missing", {}, "missing row 1: the file"),
        ("beams", {}, "asks for num_beams 4"),
        ("rounds", {}, "output_type generate_until_multi_round"),
    ],
)
def test_a_mistake_ends_the_command_with_one_message(tasks, model_args, message, benchmark, tiny, tmp_path):
    status, log = benchmark.run(tmp_path / "out", tasks, pretrained=tiny("qwen3_vl"), **model_args)
    assert status == 2 and message in log.partition("mmsp: error:")[2] and "Traceback" not in log, log


def test_several_processes_of_accelerate_are_refused(benchmark, tiny, tmp_path):
    launcher = [ENVIRONMENT / "bin/accelerate", "launch", "--multi_gpu", "--num_processes", "2"]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    status, log = benchmark.run(tmp_path / "out", "plain", launcher=launcher, pretrained=tiny("qwen3_vl"))
    assert status != 0 and "Run lmms-eval without accelerate launch" in log, log


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_lmms_evals_own_classes_answer_with_an_export_as_with_its_base(family, benchmark, tiny, trained, tmp_path):
    on_the_cpu = {"model": family, "device": "cpu", "device_map": "cpu"}
    for name, model in {"base": tiny(family), "export": trained(family) / "export"}.items():
        samples = benchmark.samples(tmp_path / name, "plain", pretrained=model, **on_the_cpu)["plain"]
        assert [sample["token_counts"][0]["output_tokens"] > 0 for sample in samples] == [True, True]
