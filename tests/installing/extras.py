"""A script: installs each extra by itself, and imports what mmsp takes from it. `make extras` runs it.

usage: python tests/installing/extras.py [EXTRA ...]

Each extra gets a new environment. To spare their downloads, all see one that holds mmsp and its dependencies alone.
"""

import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
USES = {
    "bitsandbytes": "from mmsp_models.bitsandbytes import bitsandbytes; bitsandbytes().functional",
    "decord": "import decord",
    "deepspeed": "import deepspeed",
    "dev": "import hypothesis, importlinter, mlflow, mypy, playwright, pytest, xdist",
    "fla": "from fla.ops.gated_delta_rule import chunk_gated_delta_rule",
    # flash-attn itself takes a CUDA compiler and an hour. These are what its setup.py imports.
    "flash": "import ninja, packaging, psutil, setuptools, torch.utils.cpp_extension, wheel.bdist_wheel",
    "hub": "from datasets import load_dataset",
    "metrics": "import jieba, nltk.translate.bleu_score, rouge_chinese",
    "mlflow": "import mlflow",
    "modelscope": "from modelscope import MsDataset, snapshot_download",
    "preview": "import gradio",
    "swanlab": "import swanlab",
    "tensorboard": "from torch.utils.tensorboard import SummaryWriter",
    "wandb": "import wandb",
}


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


def install(environment, requirement):
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    return subprocess.call([*pip, "install", "--quiet", "--no-compile", requirement], cwd=ROOT) == 0


def works(extra, base):
    with tempfile.TemporaryDirectory() as folder:
        environment = Path(folder)
        venv.create(environment, symlinks=True)
        (site_packages(environment) / "base.pth").write_text(str(site_packages(base)))
        if not install(environment, f".[{extra}]"):
            return False
        return subprocess.call([environment / "bin/python", "-I", "-c", USES[extra]], cwd=folder) == 0


def main(extras):
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        venv.create(base, symlinks=True)
        if not install(base, "."):
            sys.exit("mmsp itself could not be installed.")
        for extra in extras:
            if works(extra, base):
                print(f"{extra}: works", flush=True)
            else:
                print(f"{extra}: FAILED", flush=True)
                failed.append(extra)
    if failed:
        sys.exit(f"These extras failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:] or USES)
