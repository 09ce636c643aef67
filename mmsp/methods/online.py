"""What a run offers a method that learns from the policy's own samples, once the policy has loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmsp.config.keys import OnlineKeys
from mmsp.data.batch import Batch, Batcher
from mmsp.data.kept_frames import KeptFrames
from mmsp.data.sampler import Sampler
from mmsp.generation.rollout_rewards import RolloutRewards
from mmsp.generation.rollouts import RolloutSampler
from mmsp.methods.completions_log import CompletionsLog
from mmsp.methods.loaded_model import LoadedModel
from mmsp.methods.teacher import Teacher
from mmsp.sharded_model.feed import Feed
from mmsp_processors.samples.stream import Record


def longest_completed(keys: OnlineKeys, longest_prompt: int, shares_prefix: bool) -> int:
    """Returns the most tokens that a prompt of that many can have with its completions."""
    prompts = 1 if shares_prefix else keys.num_generations
    return prompts * longest_prompt + keys.num_generations * (keys.max_completion_length + 1)


@dataclass(frozen=True)
class Online:
    policy: LoadedModel
    reference: LoadedModel | None
    teacher: Teacher | None
    pixels: KeptFrames  # It holds the step's frames for the models that need their pixels.
    batcher: Batcher  # It plans the passes over the completions.
    rollouts: RolloutSampler
    rewards: RolloutRewards | None
    sampler: Sampler
    seed: int
    find_completions_file: Callable[[], Path] | None  # Only the rank that writes the run's files has it.
    resumed: Path | None  # The checkpoint that the run goes on from.
    first_step: int  # The steps that were done before this start.

    def seed_of(self, *words: int) -> int:
        """Returns a seed that depends on the run's and on these numbers."""
        return int(np.random.SeedSequence([self.seed, *words]).generate_state(1)[0])

    def open_log(self) -> CompletionsLog | None:
        """Only the first rank gets one. All ranks call it."""
        with self.policy.model.world.raising_on_all_ranks():
            return CompletionsLog(self.find_completions_file, self.first_step) if self.find_completions_file else None

    def forget_frames(self) -> None:
        for kept in (*self.rollouts.kept, self.pixels):
            kept.clear()

    def keep_pixels(self, prompts: Batch, feed: Feed) -> None:
        """Takes the frames that were decoded ahead, in a step that samples nothing."""
        for work in feed.micro_batches(prompts):
            self.pixels.keep(work.host.frames.fresh, work.host.frames.patches)

    def batch(self, records: Sequence[Record], needed: Sequence[int]) -> Batch:
        """Returns the batch in which the `needed` rows are scored as they were sampled."""
        batch = self.batcher.batch(records, only=needed)
        return replace(batch, temperature=self.rollouts.settings.temperature)
