"""Keeps `mmsp_run.json`, which says what a run is and what it wrote, and replaces an earlier run at the first save."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import (
    ANSWERS_FILE,
    COMPLETIONS_FILE,
    FINAL_SCRATCH,
    HELD_OUT_FILE,
    LOG_FILE,
    PREDICTION_FILES,
    REPORT_FILES,
    REWARDS_FILE,
    RUN_FILE,
    SAMPLES_FOLDER,
    checkpoints_in,
    continues,
    holds_saved_work,
    move_model_up,
    named_step,
    read_run,
)
from mmsp.config.keys import OutputKeys
from mmsp.console import say
from mmsp.errors import UserError, writing
from mmsp.files import write_json
from mmsp.progress import working
from mmsp.scoring.folder import EVALUATIONS, SCORES, evaluations_in
from mmsp_models.weights.digests import cache_home
from mmsp_processors.store.folder import StoreFolder
from mmsp_processors.store.reading import Store

RUN_VERSION = 1
REPLACED_LOG_FILE = "replaced_trainer_log.jsonl"
# These two serve while the folder still belongs to an earlier run.
_EARLY_EVALUATIONS = "evaluations.tmp"
_EARLY_COMPLETIONS = "completions.tmp"
_LIBRARIES = ("mmsp", "torch", "transformers", "peft", "deepspeed", "av", "pillow", "flash-attn")
_SCRATCH = re.compile(r"(checkpoint-\d+|final|removed|replaced|evaluations)\.tmp")
_UNFINISHED_FILE = re.compile(r".+\.[0-9a-f]{16}\.partial")


def abandon(checkpoint: Path) -> None:
    """Renames a checkpoint so that no run takes it for its own any more."""
    checkpoint.rename(checkpoint.with_name(f"abandoned-{os.urandom(2).hex()}-{checkpoint.name}"))


def _keep_from_uploads(folder: Path, name: str) -> None:
    """Lists a folder that holds the user's data. Both git and `hf upload` leave out what `.gitignore` lists."""
    path = folder / ".gitignore"
    entry = f"{name}/".encode()
    lines = path.read_bytes().splitlines() if path.exists() else []
    if entry not in lines:
        path.write_bytes(b"\n".join([*lines, entry, b""]))


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


class RunRecord:
    """The first rank's record of its run.

    While a run that overwrites another has saved nothing, its record is only in memory, and the other's files stay.
    """

    def __init__(
        self, keys: OutputKeys, stores: Sequence[Store], held_out: dict[str, list[int]], facts: dict[str, Any]
    ) -> None:
        """`stores` are those that the run uses, the one to train on first. `facts` go into the record."""
        self._keys = keys
        self._folder = Path(keys.output_dir)
        self._stores = stores
        self._held_out = held_out
        self._earlier = read_run(self._folder)
        self._overwrites = bool(self._earlier) and keys.overwrite_output_dir and not continues(keys)
        self._is_written = False
        self._values = {} if self._overwrites else dict(self._earlier)
        self._values |= {"version": RUN_VERSION, **facts, "libraries": _library_versions()}
        self._values |= {"files": self._values.get("files", []), "finished": False, "ended": False}

    def begin(self, resumed: Path | None, changes: list[dict[str, Any]]) -> None:
        """Records the run, once its config has proved sound. `changes` are those since the checkpoint `resumed`."""
        before = read_run(resumed) if resumed else {}
        self._values["changes"] = before.get("changes", []) + changes
        self._values["began_with_format_1"] = before.get("began_with_format_1", False)
        self._values["store"] = self._keep_samples(self._stores[0])
        if self._earlier:
            self._clear_leftovers()
        if not (self._overwrites and holds_saved_work(self._folder)):
            with self.taking_over():
                return
        say(f"The earlier run in {self._folder} stays until this one has saved something.")
        log = self._folder / LOG_FILE
        kept_log = self._folder / REPLACED_LOG_FILE
        if log.exists() and not kept_log.exists():
            with writing(kept_log):
                shutil.copyfile(log, kept_log)

    def _keep_samples(self, store: Store) -> dict[str, str]:
        """Copies samples with media out of the cache, which a container may lose. Returns where the samples are.

        They could not be made again once a media file is gone. Samples of text alone always can.
        """
        build = store.manifest["build"]
        places = {"folder": str(store.home), "build": build}
        if store.files.described and store.home.is_relative_to(cache_home().resolve()):
            copy = self._folder.resolve() / SAMPLES_FOLDER / build
            with working(f"Copying the samples to {self._folder}"), writing(copy):
                _keep_from_uploads(self._folder, SAMPLES_FOLDER)
                StoreFolder(store.home, None, say).copy_out(build, copy)
            places["copy"] = str(copy)
        return places

    def _clear_leftovers(self) -> None:
        for path in self._folder.iterdir():
            if _SCRATCH.fullmatch(path.name):
                shutil.rmtree(path)
            elif _UNFINISHED_FILE.fullmatch(path.name) or path.name == _EARLY_COMPLETIONS:
                path.unlink()
        named = named_step(self._keys)
        for step, path in checkpoints_in(self._folder).items():
            # Going back abandons the later ones, which the next start would otherwise resume from.
            if named is not None and step > named:
                abandon(path)

    def evaluations_folder(self) -> Path:
        """Returns the folder that takes the answers of this run's evaluations now."""
        with writing(self._folder):
            _keep_from_uploads(self._folder, EVALUATIONS)
        return self._folder / (EVALUATIONS if self._is_written else _EARLY_EVALUATIONS)

    def completions_file(self) -> Path:
        """Returns the file that takes this run's completions now."""
        return self._folder / (COMPLETIONS_FILE if self._is_written else _EARLY_COMPLETIONS)

    def drop_evaluations_after(self, step: int) -> None:
        """Removes the answers of the steps that are about to be taken again. It follows `begin`."""
        if self._is_written:
            for later, folder in evaluations_in(self._folder / EVALUATIONS).items():
                if later > step:
                    shutil.rmtree(folder)

    def copy_into(self, checkpoint: Path) -> None:
        write_json(checkpoint / RUN_FILE, self._values | {"finished": False})

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """Makes the folder this run's, unless it is already. The body puts what the run has saved in its place.

        A run that is overwritten is only moved aside before the body, since deleting it may take minutes.
        """
        if self._is_written:
            yield
            return
        aside = self._folder / "replaced.tmp"
        if self._overwrites:
            self._move_earlier_run(aside)
            for early, name in ((_EARLY_EVALUATIONS, EVALUATIONS), (_EARLY_COMPLETIONS, COMPLETIONS_FILE)):
                with suppress(FileNotFoundError):
                    (self._folder / early).rename(self._folder / name)
        write_json(self._folder / RUN_FILE, self._values)
        self._is_written = True
        yield
        with working("Removing the earlier run"):
            shutil.rmtree(aside, ignore_errors=True)
        if self._held_out:
            self._list_held_out()
        self._release_builds()

    def _move_earlier_run(self, aside: Path) -> None:
        names = [path.name for path in checkpoints_in(self._folder).values() if (path / RUN_FILE).exists()]
        names += [*self._earlier.get("files", ()), *REPORT_FILES, REPLACED_LOG_FILE, EVALUATIONS]
        names += [*PREDICTION_FILES, ANSWERS_FILE, REWARDS_FILE, SCORES]
        aside.mkdir()
        for path in (self._folder / Path(name).name for name in names):
            if path.exists():
                path.rename(aside / path.name)

    def _list_held_out(self) -> None:
        entries = ({"dataset": dataset, "row": row} for dataset, rows in self._held_out.items() for row in rows)
        with writing(self._folder / HELD_OUT_FILE):
            (self._folder / HELD_OUT_FILE).write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    def _release_builds(self) -> None:
        """Lets go of the preprocessed data that neither this run nor any of its checkpoints needs."""
        needed = {store.manifest["build"] for store in self._stores}
        for path in checkpoints_in(self._folder).values():
            with suppress(UserError, KeyError):
                needed.add(read_run(path)["store"]["build"])
        homes = {store.home for store in self._stores}
        if "store" in self._earlier:
            homes.add(Path(self._earlier["store"]["folder"]))
        for home in homes:
            StoreFolder(home, self._folder.resolve(), say).release(needed)
        for copy in (self._folder / SAMPLES_FOLDER).glob("*"):
            if copy.name not in needed:
                shutil.rmtree(copy)

    def publish(self, ending: dict[str, Any], write_summaries: Callable[[], None]) -> None:
        """Puts the complete model in `final.tmp` in place of an earlier one. `ending` holds the run's last `step`.

        If this is interrupted, the next start moves the remaining files.
        """
        with self.taking_over():
            for name in self._values["files"]:
                (self._folder / Path(name).name).unlink(missing_ok=True)
            self._values |= {"files": sorted(os.listdir(self._folder / FINAL_SCRATCH)), **ending}
            write_json(self._folder / RUN_FILE, self._values | {"moving_model": True})
        try:
            write_summaries()  # Now, since a run without a checkpoint could not write them after a kill.
        finally:
            move_model_up(self._folder)
            self._values["finished"] = True

    def end(self) -> None:
        """Records that the last evaluation and the summaries are done too."""
        self._values["ended"] = True
        write_json(self._folder / RUN_FILE, self._values)
