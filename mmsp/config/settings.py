"""A whole config: all the keys, and what follows from them together."""

import math
from typing import Any, Self, TypeVar

from pydantic import BaseModel, PrivateAttr, SerializationInfo, field_serializer, model_validator

from mmsp.config import keys
from mmsp.config.mistakes import find_mistakes
from mmsp.config.notices import find_notices
from mmsp.errors import UserError
from mmsp_processors.media.secrets import without_url_secrets

Group = TypeVar("Group", bound=BaseModel)
_SHORT_ROW = 128  # The tokens that a streamed row is taken to add to a pack.


class Config(
    keys.CommandKeys,
    keys.BestOfNKeys,
    keys.GenerationKeys,
    keys.BestKeys,
    keys.ScoreKeys,
    keys.LogKeys,
    keys.OutputKeys,
    keys.ComputeKeys,
    keys.ParallelKeys,
    keys.EngineKeys,
    keys.TeacherKeys,
    keys.GkdKeys,
    keys.GrpoKeys,
    keys.RewardKeys,
    keys.OnlineKeys,
    keys.PreferenceKeys,
    keys.OptimizerKeys,
    keys.BatchKeys,
    keys.LimitKeys,
    keys.MediaKeys,
    keys.DataKeys,
    keys.MethodKeys,
    keys.ModelKeys,
):
    _notices: tuple[str, ...] = PrivateAttr(())
    _written_as: dict[str, str] = PrivateAttr({})

    def name_of(self, key: str) -> str:
        """Returns the name under which the user gave a key, which may be another program's."""
        return self._written_as.get(key, key)

    @property
    def foreign_notices(self) -> tuple[str, ...]:
        """The notices about other programs' keys, which the config does not keep."""
        return self._notices

    @property
    def notices(self) -> tuple[str, ...]:
        """One line for each key that was accepted and changes nothing."""
        return (*self._notices, *find_notices(self))

    def part(self, group: type[Group]) -> Group:
        """Returns the keys of one group alone. Code below the top layer gets these, and never a whole config."""
        names = group.model_fields.keys()
        return group.model_construct(self.model_fields_set & names, **{name: getattr(self, name) for name in names})

    @property
    def packs(self) -> bool:
        is_asked = self.reads_plain_text if self.packing is None else self.packing
        return (is_asked or self.neat_packing) and self.predicts_tokens

    @property
    def planned_ranks(self) -> int | None:
        """`world_size`, unless that is a list to compare."""
        return self.world_size[0] if len(self.world_size) == 1 else None

    @property
    def profile_name(self) -> str | None:
        """`cost_profile`, unless that is a list to compare."""
        return self.cost_profile[0] if len(self.cost_profile) == 1 else None

    def batch_size(self, world_size: int) -> int:
        rows_per_group = self.per_device_train_batch_size * self.gradient_accumulation_steps
        groups = max(1, world_size // (self.sp_size or 1) // self.parallel_sizes.per_model)
        return self.global_batch_size or rows_per_group * groups

    def streamed_rows(self, world_size: int) -> int | None:
        """Returns how many rows to read from each of a hub's datasets, or None for all."""
        if not self.streaming or self.max_steps <= 0:
            return None
        if self.max_samples:
            return self.max_samples
        rows = self.max_steps * self.batch_size(world_size)
        if self.packs:
            rows *= math.ceil(self.cutoff_len / _SHORT_ROW)
        if self.val_size >= 1:
            return int(rows + self.val_size)
        return math.ceil(rows / (1 - self.val_size))

    @property
    def reads_plain_text(self) -> bool:
        """Whether the rows are text without a chat template."""
        return self.needs.row_kind == "text"

    @property
    def answers(self) -> bool:
        return not (self.reads_plain_text or self.needs.has_value_head)

    @property
    def only_predicts(self) -> bool:
        return self.do_predict and not (self.do_train or self.do_eval)

    @property
    def reads_questions(self) -> bool:
        """Whether the stage trains on prompts whose answers it may sample itself."""
        return self.needs.row_kind == "question"

    @property
    def distils(self) -> bool:
        return self.needs.distils and not self.only_predicts

    @property
    def has_rewards(self) -> bool:
        return self.needs.has_rewards and not self.only_predicts

    @property
    def samples_completions(self) -> bool:
        return self.has_rewards or (self.distils and self.lmbda > 0)

    @property
    def has_reference(self) -> bool:
        return self.needs.has_reference(self)

    @property
    def has_teacher(self) -> bool:
        return self.distils or (self.has_rewards and self.teacher_weight > 0)

    @property
    def rollout_defaults(self) -> dict[str, Any]:
        """The values of the stage's own for those keys of generation that the config does not state."""
        return {key: value for key, value in self.needs.rollout_defaults.items() if not self.states(key)}

    @property
    def scores_read_columns(self) -> bool:
        """Whether a column that the model does not see may still be read, by a metric or by a reward."""
        return bool(self.own_metrics) or self.needs.has_rewards

    @property
    def shares(self) -> bool:
        return self.share_prefix and self.mode().shares_prefixes

    @property
    def engine_name(self) -> str:
        if self.deepspeed:
            return "deepspeed"
        return self.engine or ("replicated" if self.finetuning_type == "lora" or self.is_8_bit else "fsdp")

    @property
    def recomputes(self) -> bool:
        """QLoRA always recomputes, or every layer's 4-bit weights would wait unpacked for the backward pass."""
        return super().recomputes or bool(self.quantization_bit)

    @property
    def secrets(self) -> dict[str, str]:
        """The stated secrets, by the environment variables in which their libraries look for them."""
        by_variable = {
            "HF_TOKEN": self.hf_hub_token,
            "MODELSCOPE_API_TOKEN": self.ms_hub_token,
            "SWANLAB_API_KEY": self.swanlab_api_key,
        }
        return {name: value for name, value in by_variable.items() if value}

    @field_serializer("video", "logging_dir", when_used="json-unless-none")
    def _for_records(self, place: str, info: SerializationInfo) -> str:
        """Hides the secrets in a URL. Only `stated` gives it whole, since the ranks need it."""
        return place if info.exclude_unset else without_url_secrets(place)

    @model_validator(mode="after")
    def _take_stage_defaults(self) -> Self:
        """The keys still count as not stated."""
        vars(self).update({key: value for key, value in self.needs.defaults.items() if not self.states(key)})
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if mistakes := list(find_mistakes(self)):
            raise ValueError("\n".join(mistakes))
        return self

    def stated(self) -> dict[str, Any]:
        """Returns the keys that were set, as plain values."""
        return self.model_dump(mode="json", exclude_unset=True)

    def recorded(self) -> dict[str, Any]:
        """Returns all keys as a run's record holds them. Those of generation have the values that training uses."""
        return self.model_dump(mode="json") | self.rollout_defaults

    def states(self, key: str) -> bool:
        """Whether the config gives the key a value. `enable_thinking: auto` leaves the choice open."""
        if key == "enable_thinking" and self.enable_thinking == "auto":
            return False
        return key in self.model_fields_set

    def as_stated_by(self, stated: "Config") -> "Config":
        """Returns a copy in which only the keys that the user wrote count as set, which is what notices are about."""
        copy = Config.model_construct(stated.model_fields_set, **dict(self))
        copy._notices = stated.foreign_notices
        return copy

    def require(self, *names: str) -> None:
        if missing := [name for name in names if not getattr(self, name)]:
            raise UserError(f"The config lacks {' and '.join(missing)}. See --help.")
