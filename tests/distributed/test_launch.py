"""`python -m mmsp.train` as users start it."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import yaml

from mmsp.commands import entry
from mmsp.config import load_config
from mmsp.distributed.launch import Nodes, free_port
from mmsp.errors import UserError
from stock import curves, reference
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import ONE_STEP, command, flags, read_log, shuffled, train

ROOT = Path(__file__).parents[2]


@pytest.fixture
def config(tiny, dataset, tmp_path):
    keys = ONE_STEP | dataset(MEDIA_ROWS) | {"sequence_parallel_size": 2, "plot_loss": True}
    keys |= {"model_name_or_path": str(tiny("qwen2_5_vl")), "output_dir": str(tmp_path / "out")}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(keys))
    return tmp_path / "config.yaml"


@pytest.mark.ranks
@pytest.mark.parametrize("torchrun", [False, True])
def test_it_starts_ranks_or_joins_them(torchrun, config, tiny, media, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"] if torchrun else []
    done = command(*launcher, "-m", "mmsp.train", config, "--seed", "3")
    assert done.returncode == 0, done.stderr
    assert "2 ranks, sequence_parallel_size 2" in done.stderr and "tokens/s" in done.stderr
    (line,) = read_log(tmp_path / "out")
    fields = "current_steps total_steps loss lr epoch percentage elapsed_time remaining_time throughput total_tokens"
    own = "grad_norm step_seconds tokens peak_memory_bytes data_wait_seconds tokens_per_second_per_gpu tflops_per_gpu"
    assert line.keys() == {*fields.split(), *own.split()}
    assert line["loss"] == pytest.approx(reference.sft(tiny("qwen2_5_vl"), MEDIA_ROWS, media)[0], rel=1e-4)
    assert (tmp_path / "out/training_loss.png").stat().st_size > 0


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("override", "ranks", "named"),
    [
        ("cutof_len=5", "2", "cutoff_len"),
        ("seed=1", "3", "sequence_parallel_size 2 does not divide the number of ranks, which is 3"),
        ("media_dir=nowhere", "2", "nowhere/"),
    ],
)
def test_a_mistake_gives_status_2_and_one_message(override, ranks, named, config, tmp_path):
    done = command("-m", "mmsp.train", config, override, NPROC_PER_NODE=ranks)
    assert done.returncode == 2
    (message,) = [line for line in done.stderr.splitlines() if "so far." not in line]  # Progress, on a slow machine.
    assert named in message
    assert not (tmp_path / "out/trainer_log.jsonl").exists()


@pytest.mark.ranks
def test_the_version_comes_without_importing_torch():
    done = command("-X", "importtime", "-m", "mmsp", "--version")
    assert done.stdout.splitlines() == [f"{name} {version(name)}" for name in ("mmsp", "torch", "transformers")]
    assert "torch" not in done.stderr and "transformers" not in done.stderr


@pytest.mark.ranks
def test_a_picture_that_fails_on_one_rank_stops_all(tiny, media, dataset, tmp_path):
    (tmp_path / "cut.png").write_bytes((media / "large.png").read_bytes()[:2000])
    rows = [chat("<image>", "a", images=[str(tmp_path / "cut.png")]), TEXT_ROWS[1]]
    with pytest.raises(UserError, match=r"cut\.png"):
        train(2, tiny("qwen2_vl"), tmp_path / "out", **dataset(rows))


@pytest.mark.ranks
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(way, tiny, dataset, tmp_path):
    copy = tmp_path / "source"
    for name in ("mmsp", "processors", "models"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if way == "wheel":
        assert command("-m", "build", "--wheel", "--no-isolation", cwd=copy).returncode == 0
        (package,) = copy.glob("dist/*.whl")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *step.split()], cwd=copy, check=True, capture_output=True)
        package = f"git+{copy.as_uri()}"
    site = tmp_path / "site"
    done = command("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(copy)
    keys = ONE_STEP | dataset(TEXT_ROWS) | {"model_name_or_path": tiny("qwen3"), "output_dir": "out"}
    script = (
        "import sys, mmsp.train; status = mmsp.train.main(sys.argv[1:]);"
        "print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('mmsp')), sep='\\n'); sys.exit(status)"
    )
    done = command("-c", script, *flags(keys), cwd=tmp_path, PYTHONPATH=str(site))
    assert done.returncode == 0, done.stderr
    assert {Path(file).is_relative_to(site) for file in done.stdout.splitlines()} == {True}
    assert read_log(tmp_path / "out")[0]["loss"] == pytest.approx(reference.sft(tiny("qwen3"), TEXT_ROWS)[0], rel=1e-4)


@pytest.mark.ranks
def test_two_launchers_as_two_nodes_train_as_transformers_does(config, tiny, media, tmp_path):
    steps = {"max_steps": 3, "learning_rate": 0.05, "global_batch_size": 3}
    nodes = {"NNODES": "2", "NPROC_PER_NODE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def node(number):
        keys = steps | {
            "sequence_parallel_size": 4,
            "sequence_parallel_mode": "usp",
            "save_strategy": "no",
            "output_dir": tmp_path / str(number),
        }
        return command("-m", "mmsp.train", config, *flags(keys), NODE_RANK=str(number), **nodes)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(node, (0, 1)):
            assert done.returncode == 0, done.stderr
    model = tiny("qwen2_5_vl")
    wanted = curves.sft(reference.load(model), model, shuffled(MEDIA_ROWS, steps), steps, media)
    curves.assert_follows(read_log(tmp_path / "0"), wanted)


@pytest.mark.ranks
def test_the_deepspeed_launcher_with_flags_alone(config, truth, tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    keys = yaml.safe_load(config.read_text()) | {"deepspeed": ROOT / "examples/deepspeed/z3.json"}
    launcher = [
        "--hostfile",
        tmp_path / "hosts",
        "--no_ssh_check",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    ]
    arguments = [item for key, value in keys.items() for item in (f"--{key}", value)]
    done = command("-m", "deepspeed.launcher.runner", *launcher, "--module", "mmsp.train", "--do_train", *arguments)
    assert done.returncode == 0, done.stderr
    assert "2 ranks, sequence_parallel_size 2" in done.stderr
    assert read_log(tmp_path / "out")[0]["loss"] == pytest.approx(truth("sft")[0], rel=1e-4)


@pytest.mark.ranks
@pytest.mark.parametrize("victim", ["launcher, gently", "launcher", "rank"])
def test_no_process_is_left_behind(victim, config, tmp_path):
    arguments = [sys.executable, "-m", "mmsp.train", config, "max_steps=9999", "learning_rate=0.01"]
    log, environment = tmp_path / "out/trainer_log.jsonl", os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as launcher:
        try:
            next(line for line in launcher.stderr if line.startswith("step"))
            ranks = psutil.Process(launcher.pid).children()
            second = next(rank for rank in ranks if rank.environ().get("RANK") == "1")
            {"launcher, gently": launcher.terminate, "launcher": launcher.kill, "rank": second.kill}[victim]()
            said = launcher.communicate(timeout=120)[1]  # It returns when no process holds the pipe any more.
        finally:
            launcher.kill()
    if victim == "rank":
        assert launcher.returncode == 1 and said.count("error") == 1 and "rank 1 was killed by SIGKILL" in said
        assert "runs out of memory" in said
    elif victim == "launcher, gently":
        assert (
            launcher.returncode == 143 and (tmp_path / f"out/checkpoint-{len(log.read_text().splitlines())}").is_dir()
        )
    assert not [rank for rank in psutil.wait_procs(ranks, timeout=5)[1] if rank.status() != psutil.STATUS_ZOMBIE]


KILLED_ONCE = """
import os, signal, sys
from mmsp import train
from support import faults
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    faults.in_step(3, 1, signal.SIGKILL)
train.leave(train.main(sys.argv[1:]))
"""


@pytest.mark.ranks
def test_torchrun_restarts_resume_also_where_the_config_overwrites(config, tmp_path):
    (tmp_path / "killed_once.py").write_text(KILLED_ONCE)
    launcher = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    keys = flags({"max_steps": 3, "save_steps": 2, "learning_rate": 0.01, "overwrite_output_dir": True})
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    done = command(
        "-m", "torch.distributed.run", *launcher, tmp_path / "killed_once.py", config, *keys, PYTHONPATH=path
    )
    assert done.returncode == 0, done.stderr
    assert "Resuming from" in done.stderr and len(read_log(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("variables", "started"),
    [
        ("RANK=0 WORLD_SIZE=1 NPROC_PER_NODE=2", Nodes(1, 0, 2)),
        ("RANK=2 WORLD_SIZE=3 NPROC_PER_NODE=2", Nodes(3, 2, 2)),
        ("RANK=1 WORLD_SIZE=8 PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=4", Nodes(2, 1, 4)),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 NPROC_PER_NODE=2", "as a rank"),
    ],
)
def test_a_pod_starts_its_nodes_ranks(variables, started, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(item.split("=") for item in f"MASTER_ADDR=first {variables}".split()))
    seen = []
    monkeypatch.setattr(entry, "launch", lambda nodes, *_, **__: seen.append(nodes))
    entry.on_ranks(load_config(), "train", lambda _: seen.append("as a rank"))
    assert seen == [started]
