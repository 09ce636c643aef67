"""Runs the smallest Triton kernel, and names what the machine lacks if that fails."""

import os
import shutil
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from mmsp.distributed.world import World
from mmsp.kernel_choice.measuring import Rejected, on_all_ranks


def why_no_triton(world: World) -> str | None:
    """Returns why no Triton kernel can run, as words that follow a kernel's name. All ranks call it."""

    def trial() -> float:
        try:
            launch(world.device)
        except Exception:
            missing = _missing_part()
            if missing:
                raise Rejected(f"could not be used: {missing}") from None
            raise
        return 0

    fault = on_all_ranks(world, "Triton", trial).fault
    return f"needs Triton, which {fault}" if fault else None


def launch(device: torch.device) -> None:
    from mmsp.kernel_choice.triton_probe_kernel import write_one  # Late, since it imports Triton.

    out = torch.zeros(1, device=device)
    write_one[(1,)](out)
    if out.item() != 1:
        raise Rejected("gave a wrong result")


def _missing_part() -> str | None:
    """Returns what the machine lacks for Triton, and what to do about it, or None if nothing is found.

    Triton builds a Python extension in C before its first launch, and keeps that in its cache.
    """
    if find_spec("triton") is None:
        return "it is not installed. Install the release of triton that your torch asks for"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return f"it found no C compiler ({' or '.join(compilers)}). Install gcc, or set CC to a compiler"
    header = Path(sysconfig.get_path("include")) / "Python.h"
    if not header.is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"{header} is missing. Install Python's headers, which Debian and Ubuntu call {package}"
    from triton import knobs

    cache = Path(knobs.cache.dir)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        return f"it cannot write to {cache} ({error.strerror}). Set TRITON_CACHE_DIR to a folder on the node's own disk"
    return None
