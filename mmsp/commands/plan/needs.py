"""States the memory and the time that a trial needs, as `plan.json` has them."""

from typing import Any

from mmsp.commands.plan.job import Trial
from mmsp.commands.plan.rollouts import RolloutTrial
from mmsp.commands.plan.teacher import TeacherTrial
from mmsp.planning.generation_time import fullest_load


def needs_of(trial: Trial) -> dict[str, Any]:
    """Returns the memory and the time that a trial's settings need."""
    job = trial.job
    tokens = trial.held_tokens
    needs = {
        "engine": trial.config.engine_name,
        "tokens_per_rank": tokens,
        "memory_bytes": _with_resident(trial, trial.planner.memory.parts(tokens)),
        "host_memory_bytes": round(trial.host_bytes(tokens)),
        "stage_layers": list(trial.planner.cost.stages),
        "seconds_per_step": trial.seconds,
        "steps": job.step_count,
        "rows_per_step": job.rows_per_step,
        "run_seconds": trial.seconds * job.run_in_steps if job.step_count else None,
    }
    if trial.rollouts or trial.teacher:
        needs["seconds_by_part"] = trial.seconds_by_part._asdict()
    if trial.teacher:
        needs["teacher"] = _teacher_needs(trial.teacher)
    if trial.rollouts:
        needs["rollouts"] = _rollouts_needs(trial, trial.rollouts)
    return needs


def _with_resident(trial: Trial, parts: dict[str, float]) -> dict[str, int]:
    """Returns the policy's bytes on the device by their names, and those of the models that stay beside it."""
    if trial.resident_bytes:
        parts = parts | {"frozen models": trial.resident_bytes}
    return {name: round(part) for name, part in parts.items()}


def _teacher_needs(teacher: TeacherTrial) -> dict[str, Any]:
    planner = teacher.planner
    return {
        "fits": teacher.fits,
        "stays": teacher.job.model.stays,
        "longest_sample": teacher.job.demand.longest,
        "longest_that_fits": min(planner.fitting_tokens * planner.largest_group, planner.room),
    }


def _rollouts_needs(trial: Trial, rollouts: RolloutTrial) -> dict[str, Any]:
    planner = rollouts.planner
    demand = planner.demand
    micro_batches = []
    reused_tokens = 0
    if rollouts.fits:
        for step in range(len(trial.job.steps)):
            micro_batches += rollouts.micro_batches(step)
            reused_tokens = max(reused_tokens, sum(prompt.tokens for prompt in rollouts.reused_prompts(step)))
    fullest = fullest_load(planner, micro_batches)
    return {
        "fits": rollouts.fits,
        "longest_prompt": demand.longest,
        "longest_prompt_that_fits": rollouts.job.prompt_tokens(trial.reach * planner.cluster.ranks),
        "num_generations": demand.answers_per_prompt,
        "max_completion_length": demand.new_tokens,
        "num_iterations": rollouts.job.method.steps_per_batch,
        "sampled_share": rollouts.job.method.sampled_share,
        "answers_at_once": planner.answers_at_once,
        "gathers_for_each_token": planner.sizes.zero_stage == 3 and not planner.holds_weights,
        "tokens_per_rank": fullest.share.tokens,
        "memory_bytes": _with_resident(trial, planner.memory.parts(*fullest)),
        "kept_frames_bytes": round(rollouts.kept_bytes),
        "kept_attention_bytes": reused_tokens * rollouts.reuse.token_bytes // planner.cluster.ranks,
    }
