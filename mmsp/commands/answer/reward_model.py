"""Finds and loads a reward model, and keeps its rewards in `mmsp_rewards.jsonl` so that none is computed twice."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import REWARDS_FILE
from mmsp.commands import assembly
from mmsp.commands.answer.journal import DATA_SETTING, read_whole_lines
from mmsp.commands.answer.loading import AnsweringModel, build_frozen
from mmsp.commands.results.finding import Found, find_answering
from mmsp.config import Config
from mmsp.config.effects import INPUT_SETTINGS
from mmsp.config.keys import LimitKeys, ModelKeys
from mmsp.distributed.rendezvous import launched_ranks
from mmsp.distributed.world import World
from mmsp.errors import USER_ERRORS, Interrupted, UserError, writing
from mmsp.files import replacing
from mmsp.generation.rewards import ROWS_PER_BATCH, Rewarder, Rewards
from mmsp.planning.generation_planner import Demand
from mmsp.progress import working
from mmsp.signals import catching_signals
from mmsp_models.adapters.files import listed_tensors, read_value_head
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import Store
from mmsp_processors.store.recipe import digest
from mmsp_processors.text.answered import AnswerEncoder

FORMAT_VERSION = 1
_HEAD = "v_head."
# These keys describe the model that answers, and say nothing about another.
_OF_THE_POLICY = {
    *(ModelKeys.model_fields.keys() - {"cache_dir"}),
    *LimitKeys.model_fields,
    *("output_dir", "resume_from_checkpoint", "template", "default_system", "enable_thinking"),
}


def find_reward_model(config: Config) -> Found:
    """Finds the model that `reward_model` names. It brings its own settings, and has the config's limits otherwise."""
    defaults = {key: Config.model_fields[key].default for key in _OF_THE_POLICY}
    named = {"model_name_or_path": config.reward_model, "stage": "rm"}
    stated = (config.model_fields_set - _OF_THE_POLICY - set(INPUT_SETTINGS)) | named.keys()
    own = Config.model_construct(stated, **dict(config) | defaults | named)
    found = find_answering(own, refuses_other_base=False, takes_reward_model=True)
    require_value_head(found)
    return found


def check_reward_model(config: Config) -> None:
    """Refuses a reward model that is missing, or that the ranks cannot divide as they divide the model that answers."""
    found = find_reward_model(config)
    tensor_size = config.answering_sizes(launched_ranks()).tensor
    if tensor_size == 1 and config.expert_parallel_size == 1:
        return
    try:
        build_frozen(found.config.with_values({"tensor_parallel_size": tensor_size}))
    except USER_ERRORS as error:
        raise UserError(
            f"The ranks cannot divide the reward model {found.folder} as they divide the model that answers: {error} "
            "Predict without reward_model first. Then add it and leave that size out, which keeps the answers."
        ) from None


def require_value_head(found: Found) -> None:
    adapter = assembly.find_adapter(found.config)
    if adapter:
        names = [*read_value_head(adapter), *listed_tensors(adapter)]
    else:
        names = list(assembly.open_source(found.config).value_head())
    if not any(_HEAD in name for name in names):
        raise UserError(f"{found.folder} has no value head, so it gives no rewards. Name a result of stage rm.")


def make_answer_encoder(config: Config) -> AnswerEncoder:
    source = assembly.open_source(config)
    preprocessor = assembly.make_preprocessor(config, source)
    return AnswerEncoder(source.tokenizer, preprocessor.rules, preprocessor.settings())


class _RewardFile:
    """Its first line holds all that the rewards depend on. Those of another model are dropped."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._path = folder / REWARDS_FILE
        first = json.loads(json.dumps({"version": FORMAT_VERSION, "settings": settings}))
        lines = read_whole_lines(self._path)
        kept = lines[1:] if lines[:1] == [first] else []
        self.earlier: Rewards = {bytes.fromhex(line["answer"]): line["reward"] for line in kept}
        with replacing(self._path) as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in (first, *kept)))

    def add(self, rewards: Rewards) -> None:
        with writing(self._path), self._path.open("a") as file:
            for key, reward in rewards.items():
                file.write(json.dumps({"answer": key.hex(), "reward": reward}) + "\n")


def compute_rewards(found: Found, records: Sequence[Record], store: Store, folder: Path, world: World) -> Rewards:
    """Returns the reward of each of the records' streams. The weights load only if `folder` lacks one.

    All ranks call it. `store` holds the rows' prompts.
    """
    longest, longest_name = max((len(stream), record.name) for record in records for stream in record.streams)
    answering = AnsweringModel.of(found, world, Demand(longest, longest_name, new_tokens=0))
    file = None  # Only the first rank has one.
    with world.raising_on_all_ranks():
        if world.rank == 0:
            file = _RewardFile(folder, _settings(answering, store))
    rewards = dict(world.all_gather(file.earlier if file else {})[0])
    waiting = _without_known(records, rewards)
    if not waiting:
        return rewards

    rewarder = _load(answering, store)
    total = sum(len(record.streams) for record in waiting)
    with (
        catching_signals("Stopping after the rewards that are under way.") as caught,
        working("Computing rewards", total, "answers") as progress,
        closing(rewarder.rewards(waiting)) as parts,
    ):
        for part in parts:
            rewards |= part
            progress.advance(len(part))
            with world.raising_on_all_ranks():
                if file:
                    file.add(part)
            if signal := int(world.max_over_ranks(caught.number)):
                raise Interrupted(signal, "Stopped. The rewards so far are kept, and the same command goes on.")
    return rewards


def _settings(answering: AnsweringModel, store: Store) -> dict[str, Any]:
    head = {}
    for name, given in answering.model.given.items():
        if name.startswith(_HEAD):
            tensor = given() if callable(given) else given
            head[name] = tensor.float().tolist()
    return answering.identity | {"the value head": digest(head), DATA_SETTING: store.manifest["identities"]}


def _without_known(records: Sequence[Record], known: Rewards) -> list[Record]:
    """Leaves out the answers that have a reward, and those that repeat another."""
    taken = set(known)
    waiting = []
    for record in records:
        streams = {stream.key: stream for stream in record.streams if stream.key not in taken}
        taken.update(streams)
        if streams:
            waiting.append(replace(record, streams=tuple(streams.values())))
    return waiting


def _load(answering: AnsweringModel, store: Store) -> Rewarder:
    config = answering.config
    model = answering.model
    planner = answering.planner
    return Rewarder(
        model=answering.load_sharded(),
        batcher=assembly.make_prompt_batcher(config, model, planner),
        feeder=assembly.make_feeder(config, model, [store], planner, answering.world, cache=None),
        batch_size=config.generation_batch_size or ROWS_PER_BATCH,
    )
