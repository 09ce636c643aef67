"""Divides the memory among a run's models, and makes the planner of each kind of pass."""

from dataclasses import dataclass

from mmsp.commands import assembly
from mmsp.commands.answer.parts import demand_of, longest_prompt
from mmsp.commands.frozen.model import FrozenModel
from mmsp.commands.frozen.teacher import PlannedTeacher, TeacherModel, require_room
from mmsp.commands.train.inputs import Inputs
from mmsp.config import Config
from mmsp.data.sampler import Sampler
from mmsp.distributed.world import World
from mmsp.planning.generation_planner import Demand, GenerationPlanner
from mmsp.planning.hardware import Profile
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster
from mmsp.sharded_model.building import Model


@dataclass(frozen=True)
class Plans:
    planner: Planner
    generation_planner: GenerationPlanner | None  # Only a run whose evaluations generate answers has one.
    rollout_planner: GenerationPlanner | None  # Only a method that samples its answers has one.
    reward_model: FrozenModel | None  # Such a method may have these two.
    reward_planner: GenerationPlanner | None
    teacher: PlannedTeacher | None
    longest: int  # The tokens of the longest sample or prompt.


def plan_run(
    config: Config, inputs: Inputs, policy: Model, sampler: Sampler, profile: Profile, world: World
) -> tuple[Config, Plans]:
    """Refuses a row that one of the passes has no room for. The config comes back with the engine that fits."""
    method = assembly.make_method(config)
    longest_row, longest_name = sampler.longest(config.shares)
    demand = assembly.rollout_demand(config, longest_row, longest_name)
    longest = method.longest_sample(longest_row, config.shares)
    if method.samples_answers:
        longest_name += " with its completions"
        profile = assembly.beside_reference(config, policy, profile, world.size)
    if inputs.scored:
        longest, longest_name = max((longest, longest_name), longest_prompt(config, inputs.scored))

    # A frozen model's own planner counts its weights, and so gets the memory that only the other one leaves.
    reward_model = teacher_model = None
    for_reward_model = for_teacher = profile
    if inputs.rewards and inputs.rewards.reward_model:
        reward_model = FrozenModel.of(inputs.rewards.reward_model.found.config, world.size)
        profile = for_teacher = reward_model.leaves(profile, world.size)
    if inputs.teacher:
        teacher_model = TeacherModel.of(inputs.teacher.found.config, inputs.teacher.words, world.size)
        for_reward_model = teacher_model.leaves(for_reward_model, world.size)
        profile = teacher_model.leaves(profile, world.size)

    cluster = Cluster(world.size, world.node_size)
    config = assembly.with_fitting_engine(config, policy, cluster, profile, longest)
    typical = assembly.typical_samples(config, policy, sampler) if world.stages > 1 else ()
    planner = assembly.make_planner(config, policy, cluster, profile, longest, typical)
    planner.require_room(longest, longest_name)

    def plan_generation(demand: Demand) -> GenerationPlanner:
        of_prompts = assembly.plan_generation(config, policy, cluster, profile, demand)
        of_prompts.require_room()
        return of_prompts

    rollout_planner = plan_generation(demand) if method.samples_answers else None
    reward_planner = None
    if reward_model:
        name = f"For the reward model, {demand.longest_name}"
        to_judge = Demand(demand.longest + demand.new_tokens, name, new_tokens=0)
        reward_planner = reward_model.planner_beside(planner, for_reward_model, to_judge)
        reward_planner.require_room()
    teacher = None
    if inputs.teacher and teacher_model:
        rows = inputs.teacher.rows
        teacher_planner = teacher_model.planner(planner, for_teacher, teacher_model.demand(rows, sampler))
        require_room(teacher_planner)
        teacher = PlannedTeacher(teacher_model, rows, teacher_planner, world)
    return config, Plans(
        planner=planner,
        generation_planner=plan_generation(demand_of(config, inputs.scored)) if inputs.scored else None,
        rollout_planner=rollout_planner,
        reward_model=reward_model,
        reward_planner=reward_planner,
        teacher=teacher,
        longest=longest,
    )
