"""Makes what a method needs that samples its own answers: the sampler, and the models that stay beside it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from mmsp.checkpoints.run_record import RunRecord
from mmsp.commands import assembly
from mmsp.commands.answer.answerer import make_answerer
from mmsp.commands.frozen.model import FrozenModel
from mmsp.commands.train.reward_inputs import RewardInputs
from mmsp.commands.train.reward_model import make_rewarder
from mmsp.commands.train.rollout_keys import rollout_settings
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.kept_frames import KeptFrames
from mmsp.generation.rollout_rewards import RolloutRewards
from mmsp.generation.rollouts import RolloutSampler
from mmsp.methods.loaded_model import LoadedModel
from mmsp.methods.online import Online
from mmsp.sharded_model.passes import ShardedModel

if TYPE_CHECKING:
    from mmsp.commands.train.services import Services


def make_online(
    services: "Services",
    rewards: RewardInputs | None,
    model: ShardedModel,
    cache: FeatureCache | None,
    record: RunRecord | None,
) -> Online:
    setup = services.setup
    config = setup.config
    policy = setup.policy
    world = model.world
    stores = setup.sampler.stores
    assert setup.rollout_planner

    # A tower that trains needs the pixels in each pass, and so does a reference with another tower.
    features = KeptFrames(world, are_features=True)
    pixels = KeptFrames(world, are_features=False)

    def loaded(sharded: ShardedModel, takes_features: bool) -> LoadedModel:
        feeder = assembly.make_feeder(config, policy, stores, setup.planner, world, cache if takes_features else None)
        return LoadedModel(sharded, feeder, features if takes_features else pixels)

    tower_is_frozen = not policy.sizes.tower_trains
    of_policy = loaded(model, tower_is_frozen)
    of_reference = None
    if setup.method.needs_reference:
        with world.raising_on_all_ranks():
            shares_tower = tower_is_frozen and setup.reference.has_tower_of(policy.source)
        of_reference = loaded(services.load_resident_reference(), shares_tower)
    kept = [each.kept for each in (of_policy, of_reference) if each]

    def frames_for(frozen: FrozenModel) -> KeptFrames:
        if frozen.model.rules != policy.rules:  # It cuts its frames otherwise, so nothing is kept for it.
            return KeptFrames(world, are_features=False)
        with world.raising_on_all_ranks():
            shares_tower = tower_is_frozen and frozen.has_tower_of(policy)
        kept.append(features if shares_tower else pixels)
        return kept[-1]

    rewarder = None
    if rewards and rewards.reward_model and setup.reward_model and setup.reward_planner:
        judge = setup.reward_model.load(setup.reward_planner, stores, frames_for(setup.reward_model), world)
        rewarder = make_rewarder(rewards.reward_model, setup.reward_model, setup.reward_planner, judge)
    teacher = setup.teacher.load(frames_for(setup.teacher.model.frozen)) if setup.teacher else None
    rollout_rewards = None
    if rewards:
        rollout_rewards = RolloutRewards(rewards.functions, rewarder, rewards.weights, rewards.questions, world)

    answerer = make_answerer(config, policy, model.engine, setup.rollout_planner, world, stores, cache)
    return Online(
        policy=of_policy,
        reference=of_reference,
        teacher=teacher,
        pixels=pixels,
        batcher=replace(assembly.make_batcher(config, policy, setup.planner), group_by_media=True),
        rollouts=RolloutSampler(answerer, rollout_settings(config), config.num_generations, list(dict.fromkeys(kept))),
        rewards=rollout_rewards,
        sampler=setup.sampler,
        seed=config.seed,
        find_completions_file=record.completions_file if record else None,
        resumed=services.resumed,
        first_step=setup.checkpoint.step if setup.checkpoint else 0,
    )
