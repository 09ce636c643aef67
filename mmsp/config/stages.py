"""Says what each stage needs of a run. The commands go by this table, so a new stage gets all that it lists."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from mmsp.config.keys.distillation import GkdKeys, TeacherKeys
from mmsp.config.keys.grpo import GrpoKeys
from mmsp.config.keys.online import OnlineKeys, RewardKeys
from mmsp_processors.conversation import RowKind

if TYPE_CHECKING:
    from mmsp.config.settings import Config

REFERENCE_KEYS = ("ref_model", "ref_model_adapters", "ref_model_quantization_bit")
_PREFERENCE_KEYS = ("pref_beta", "pref_ftx", *REFERENCE_KEYS)
_SAMPLING_KEYS = tuple(OnlineKeys.model_fields)
TEACHER_KEYS = tuple(key for key in TeacherKeys.model_fields if key != "teacher_kl_coef")
_WHOLE_DISTRIBUTION = {"top_p": 1.0, "top_k": 0}  # A prediction's defaults would cut what the loss is about.


class Stage(NamedTuple):
    row_kind: RowKind  # What preprocessing reads from a dataset's row. To a `question`, answers may be sampled.
    own_keys: tuple[str, ...] = ()  # A key that is listed for any stage has no effect in those that do not list it.
    defaults: Mapping[str, Any] = {}  # These replace the keys' usual defaults.
    rollout_defaults: Mapping[str, Any] = {}  # These do so for the completions, and not for a prediction.
    predicts_tokens: bool = False  # Whether it learns the next token, and so may pack, drop out and report accuracy.
    has_value_head: bool = False  # Whether the model scores an answer's last token, and does not generate.
    has_reference: Callable[["Config"], bool] = lambda config: False
    has_rewards: bool = False  # Whether it samples completions in every step, and gets their rewards.
    distils: bool = False  # Whether it gets a teacher's distributions, and samples in the share `lmbda` of its steps.


STAGES = {
    "sft": Stage("dialogue", ("mask_history",), predicts_tokens=True),
    "pt": Stage("text", predicts_tokens=True),
    "dpo": Stage(
        "pair",
        (*_PREFERENCE_KEYS, "pref_loss", "dpo_label_smoothing", "simpo_gamma"),
        has_reference=lambda config: config.pref_loss not in ("orpo", "simpo"),
    ),
    "rm": Stage("pair", has_value_head=True),
    "kto": Stage(
        "verdict", (*_PREFERENCE_KEYS, "kto_chosen_weight", "kto_rejected_weight"), has_reference=lambda config: True
    ),
    "grpo": Stage(
        "question",
        (*_SAMPLING_KEYS, *RewardKeys.model_fields, *GrpoKeys.own_keys(), *REFERENCE_KEYS, *TeacherKeys.model_fields),
        rollout_defaults={"temperature": 1.0, **_WHOLE_DISTRIBUTION},
        has_reference=lambda config: config.beta > 0,
        has_rewards=True,
    ),
    "gkd": Stage(
        "question",
        (*_SAMPLING_KEYS, *GkdKeys.own_keys(), *TEACHER_KEYS),
        defaults={"num_generations": 1, "beta": 0.5},
        rollout_defaults={"temperature": 0.9, **_WHOLE_DISTRIBUTION},
        distils=True,
    ),
}


def keys_of_other_stages(stage: Stage) -> list[str]:
    """Returns the keys that have no effect in the stage."""
    listed = dict.fromkeys(key for other in STAGES.values() for key in other.own_keys)
    return [key for key in listed if key not in stage.own_keys]
