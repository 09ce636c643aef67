"""Says which rewards each dataset gets, without loading any."""

from collections.abc import Iterator, Sequence

from mmsp.config import Config
from mmsp.config.keys.metrics import REWARD_MODEL, REWARDS, metric_name
from mmsp.errors import UserError
from mmsp.scoring.choosing import built_in_of_entry
from mmsp_processors.formats.dataset import Dataset


def reward_names(config: Config, name: str, dataset: Dataset | None) -> list[str]:
    """Returns the reward functions of one dataset. Its entry's count only if the config names no reward at all."""
    if config.reward_funcs or config.reward_model:
        return [metric_name(reward) for reward in config.reward_funcs]
    if not dataset:
        raise UserError(f"stage {config.stage} needs reward_funcs, or the entry of {name} to take them from.")
    if not dataset.reward_funcs:
        raise UserError(
            f"stage {config.stage} needs a reward, and the dataset {name} brings none. Set reward_funcs, such as "
            "choice_accuracy or FILE.py:function, or set reward_model."
        )
    return built_in_of_entry(name, dataset.reward_funcs, REWARDS)


def about_rewards(config: Config, datasets: Sequence[Dataset]) -> Iterator[str]:
    """Yields each dataset's rewards, or why a run would refuse it."""
    of_model = [REWARD_MODEL] if config.reward_model else []
    for dataset in datasets:
        try:
            names = [*reward_names(config, dataset.name, dataset), *of_model]
        except UserError as error:
            yield f"Warning: {error}"
        else:
            yield f"The rewards of {dataset.name}: {', '.join(names)}."
