"""Runs every GPU check, the most informative first, and writes one report to paste into a bug report.

It goes on after a failure, and rewrites the report after each check. It needs only the standard library, so that it
can still say what a machine lacks.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "wheels"
_KEPT_LINES = 60  # Of each check's output.
_PLAIN_OUTPUT = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
MACHINE = """
import importlib, platform, subprocess, shutil
print(platform.platform(), "Python", platform.python_version())
missing = []
for name in '''torch torchvision triton transformers accelerate peft av pydantic pillow_heif qwen_vl_utils joblib psutil
        pyarrow scipy matplotlib rich requests yaml pytest pytest_timeout deepspeed flash_attn fla'''.split():
    try:
        print(name, getattr(importlib.import_module(name), "__version__", ""), end="; ")
    except Exception as error:
        missing += [] if name in ("deepspeed", "flash_attn") else [f"{name} ({error})"]
import torch
from mmsp.distributed.device import device_name, gpu_count, local_device
from mmsp.distributed.cores import usable_cores
from mmsp.errors import UserError
try:
    gpu_count()
except UserError as error:
    raise SystemExit(f"\\nMissing: a GPU that torch can use. {error}")
print(f"\\n{gpu_count()} x {device_name(local_device(0))}, {usable_cores()} cores, CUDA {torch.version.cuda}")
if torch.cuda.is_available():
    print("cuDNN", torch.backends.cudnn.version(), "NCCL", torch.cuda.nccl.version(), flush=True)
if shutil.which("nvidia-smi"):
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total,memory.used", "--format=csv"])
if missing or not gpu_count():
    raise SystemExit(f"Missing: {', '.join(missing) or 'a GPU that torch can use'}.")
"""


def checks(simulated: bool) -> dict[str, tuple[str, int, list[str]]]:
    """By name: what it does, its limit in seconds, and Python's arguments."""

    def tests(file: str, *words: str) -> list[str]:
        workers = ["-n", str(max(1, min(4, (os.cpu_count() or 1) // 4)))] if find_spec("xdist") else []
        chosen = " and ".join(["simulated" if simulated else "cuda", *words])
        return [
            "-m",
            "pytest",
            f"tests/{file}",
            "-k",
            chosen,
            "-v",
            "--no-header",
            "--tb=short",
            "-rfEs",
            "--show-capture=no",
            "--disable-warnings",
            *workers,
        ]

    def measure(part: str) -> list[str]:
        return ["benchmarks/gpu/measure.py", part, *["--smoke"] * simulated]

    return {
        "machine": ("Versions and devices", 120, ["-c", MACHINE]),
        "kernels": ("The self-check at Qwen3.5-4B's shape, and attention's speed", 1200, measure("kernels")),
        "first_run": ("mmsp train on a tiny Qwen3.5", 900, measure("first_run")),
        "verify": ("mmsp verify on a tiny Qwen3.5", 900, measure("verify")),
        "step": ("Qwen3.5-4B's shape near 32k tokens of video, against transformers with fla", 1500, measure("step")),
        "generation": ("mmsp predict with Qwen3.5-4B's shape, on 32k tokens of video", 550, measure("generation")),
        "answers": ("Generated answers against transformers", 300, tests("generation/test_answers.py")),
        "slots": ("Many samples in bf16, with fixed shapes", 300, tests("generation/test_slots.py")),
        "grpo": ("GRPO's steps against transformers", 300, tests("methods/test_grpo.py")),
        "gkd": ("Distillation's steps against transformers", 300, tests("methods/test_gkd.py")),
        "kernel_tests": ("Each kernel against dense attention", 300, tests("attention/test_gpu_kernels.py")),
        "one_rank": ("Steps on one rank against transformers", 550, tests("trainer/test_gpu_training.py", "one_rank")),
        "two_ranks": (
            "Steps on two NCCL ranks, sharing a GPU if need be",
            550,
            tests("trainer/test_gpu_training.py", "2_ranks"),
        ),
        "more_ranks": (
            "The same on three and four",
            400,
            tests("trainer/test_gpu_training.py", "not (one_rank or 2_ranks)"),
        ),
        "one_of_eight": ("One rank of 8 with Qwen3.5-9B's shape, against its count", 550, measure("one_of_eight")),
        "longest": ("Qwen2.5-VL-7B's shape with LoRA at up to 262,144 tokens", 550, measure("longest")),
    }


def run(arguments: list[str], seconds: int, environment: dict[str, str]) -> tuple[str, str]:
    """The outcome, and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        options = {"stdout": output, "stderr": output, "env": environment, "cwd": ROOT, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *arguments], **options)
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
            os.killpg(process.pid, signal.SIGINT)  # pytest then tells of the failures so far.
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any ranks that it started.
        output.seek(0)
        return outcome, output.read()


def shortened(output: str) -> str:
    lines = [line[:300] for line in output.strip().splitlines()]
    if len(lines) > _KEPT_LINES:
        middle = slice(15, 15 - _KEPT_LINES)
        errors = dict.fromkeys(
            line for line in lines[middle] if re.search(r"^Result: |^____|Error\b|error:|^E +assert", line)
        )
        lines[middle] = [
            "[Only results and errors are kept from here ...]",
            *list(errors)[:_KEPT_LINES],
            "[... to here.]",
        ]
    return "\n".join(lines)


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(checks(False))}")
    parser.add_argument("--report", type=Path, default=Path("gpu_report.txt"))
    parser.add_argument("--simulated", action="store_true", help="rehearse on the tests' simulated GPU, at toy sizes")
    options = parser.parse_args()
    listed = checks(options.simulated)
    if unknown := [name for name in options.only if name not in listed]:
        parser.error(f"{unknown[0]} is none of {', '.join(listed)}")
    listed = {name: check for name, check in listed.items() if name in ("machine", *(options.only or listed))}
    if wheels := sorted(map(str, WHEELS.glob("*.whl"))):
        install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", str(scratch / "site"), *wheels]
        listed = {"wheels": ("Installing wheels/ into a temporary folder", 200, install)} | listed
    paths = [
        scratch / "site",
        ROOT,
        ROOT / "processors",
        ROOT / "models",
        ROOT / "benchmarks",
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    title = (
        "mmsp's GPU report"
        + " (SIMULATED: nothing here ran on a GPU, and no figure means anything)" * options.simulated
    )
    # Compiled kernels would otherwise go with each check's temporary folder.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch / "compiled"))
    if options.simulated:
        os.environ["SIMULATED_FLA"] = "1"
    outcomes, details = dict.fromkeys(listed, "not run"), []
    for name, (purpose, seconds, arguments) in listed.items():
        print(f"== {name}: {purpose}", flush=True)
        # pytest's ranks take the simulated GPU themselves.
        simulates = options.simulated and arguments[0] != "-m"
        path = os.pathsep.join(map(str, paths + [ROOT / "tests/simulated/site", ROOT / "tests"] * simulates))
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as own:  # A check that is stopped cannot remove its own files.
            outcome, output = run(arguments, seconds, os.environ | _PLAIN_OUTPUT | {"PYTHONPATH": path, "TMPDIR": own})
        outcomes[name] = f"{outcome} in {time.monotonic() - started:.0f} s"
        details.append(f"== {name}: {purpose}\n{shortened(output)}")
        print(shortened(output), outcomes[name], sep="\n", flush=True)
        summary = "\n".join([title, *(f"  {name:14}{outcome}" for name, outcome in outcomes.items())])
        options.report.write_text("\n\n".join([summary, *details]) + "\n")
        if "Missing: a GPU" in output:
            break
    print(f"\n{summary}\nThe whole report is in {options.report}.")
    return int(not all(outcome.startswith("passed") for outcome in outcomes.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
