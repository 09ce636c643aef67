"""A whole config: all the keys, what follows from them, and the combinations that make no sense."""

import math
from typing import Any, Self, TypeVar

from pydantic import BaseModel, PrivateAttr, SerializationInfo, field_serializer, field_validator, model_validator

from mmsp.config import keys
from mmsp.config.notices import find_notices
from mmsp.errors import UserError
from mmsp_processors.formats.locating import public_url
from mmsp_processors.media.secrets import without_url_secrets

Group = TypeVar("Group", bound=BaseModel)
_SHORT_ROW = 128  # The tokens that a streamed row is taken to add to a pack.


class Config(
    keys.CommandKeys,
    keys.GenerationKeys,
    keys.BestKeys,
    keys.ScoreKeys,
    keys.LogKeys,
    keys.OutputKeys,
    keys.ComputeKeys,
    keys.ParallelKeys,
    keys.EngineKeys,
    keys.PreferenceKeys,
    keys.OptimizerKeys,
    keys.BatchKeys,
    keys.MediaKeys,
    keys.DataKeys,
    keys.MethodKeys,
    keys.ModelKeys,
):
    _notices: tuple[str, ...] = PrivateAttr(())

    @property
    def foreign_notices(self) -> tuple[str, ...]:
        """Those of `notices` about keys that the config does not keep."""
        return self._notices

    @property
    def notices(self) -> tuple[str, ...]:
        """One line for each key that was accepted and changes nothing."""
        return (*self._notices, *find_notices(self))

    def part(self, group: type[Group]) -> Group:
        """The keys of one group alone. Code below the top layer gets these, and never a whole config."""
        names = group.model_fields.keys()
        return group.model_construct(self.model_fields_set & names, **{name: getattr(self, name) for name in names})

    @property
    def packs(self) -> bool:
        wanted = self.neat_packing or (self.stage == "pt" if self.packing is None else self.packing)
        return wanted and self.predicts_tokens

    def batch_size(self, world_size: int) -> int:
        rows_per_group = self.per_device_train_batch_size * self.gradient_accumulation_steps
        groups = max(1, world_size // (self.sp_size or 1) // self.parallel_sizes.per_model)
        return self.global_batch_size or rows_per_group * groups

    def streamed_rows(self, world_size: int) -> int | None:
        """The rows to read from each of a hub's datasets, or None for all."""
        if not self.streaming or self.max_steps <= 0:
            return None
        samples = self.max_steps * self.batch_size(world_size)
        rows = samples * math.ceil(self.cutoff_len / _SHORT_ROW) if self.packs else samples
        rows = int(rows + self.val_size) if self.val_size >= 1 else math.ceil(rows / (1 - self.val_size))
        return self.max_samples or rows

    @property
    def answers(self) -> bool:
        return self.stage not in ("pt", "rm")

    @property
    def only_predicts(self) -> bool:
        return self.do_predict and not (self.do_train or self.do_eval)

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
        """Without it, every layer's 4-bit weights would wait unpacked for the backward pass."""
        return super().recomputes or bool(self.quantization_bit)

    @property
    def secrets(self) -> dict[str, str]:
        """By the environment variables in which their libraries look for them."""
        named = {"HF_TOKEN": self.hf_hub_token, "MODELSCOPE_API_TOKEN": self.ms_hub_token}
        return {name: value for name, value in (named | {"SWANLAB_API_KEY": self.swanlab_api_key}).items() if value}

    @field_validator("skip_media")
    @classmethod
    def _without_logins(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """An entry is only ever compared, so a URL's digest serves as well as its password or signature."""
        return tuple(public_url(name) for name in names)

    @field_serializer("video", "logging_dir", when_used="json-unless-none")
    def _for_records(self, place: str, info: SerializationInfo) -> str:
        """These may be URLs. Only `stated` gives them whole, since the ranks need them."""
        return place if info.exclude_unset else without_url_secrets(place)

    @model_validator(mode="after")
    def _check(self) -> Self:
        evaluates = self.do_eval or self.eval_schedule != "no"
        half = self.bf16 or self.pure_bf16
        # Asking a mode imports torch, which a config that leaves it at its default need not wait for.
        mistakes = self._mode_mistakes() if "sequence_parallel_mode" in self.model_fields_set else {}
        for kind in ("image", "video"):
            least, most = getattr(self, f"{kind}_min_pixels"), getattr(self, f"{kind}_max_pixels")
            is_stated = f"{kind}_min_pixels" in self.model_fields_set
            mistakes[f"{kind}_min_pixels ({least}) is above {kind}_max_pixels ({most})"] = least > most and is_stated
        chances, ring = self.interleave_probs, self.sequence_parallel_ring_degree
        has_eval_data = self.eval_dataset or self.val_size
        misplaced_smoothing = self.dpo_label_smoothing and self.pref_loss != "sigmoid"
        mistakes |= {
            "interleave_probs needs one number for each dataset": chances and len(chances) != len(self.dataset),
            "interleave_probs needs an interleaving mix_strategy": chances and self.mix_strategy == "concat",
            "sequence_parallel_ring_degree needs a fixed sequence_parallel_size": ring and not self.sp_size,
            "Set bf16 or fp16, not both": half and self.fp16,
            "engine is deepspeed, so set deepspeed to a JSON file": self.engine == "deepspeed" and not self.deepspeed,
            "deepspeed is set, so remove the key engine": self.deepspeed and self.engine not in (None, "deepspeed"),
            "fsdp_offload needs engine: fsdp": self.fsdp_offload and self.engine_name != "fsdp",
            "expert_parallel_size does not work with deepspeed. Remove deepspeed, and FSDP shards the model": (
                self.deepspeed and self.expert_parallel_size > 1
            ),
            "Set eval_dataset or val_size, not both. To override a config file's val_size, add val_size=0": (
                self.eval_dataset and self.val_size
            ),
            "Evaluation (do_eval, eval_strategy or eval_steps) needs eval_dataset or val_size": (
                evaluates and not has_eval_data
            ),
            "eval_on_start needs eval_dataset or val_size": self.eval_on_start and not has_eval_data,
            "do_predict after training needs eval_dataset or val_size": (
                self.do_predict and self.do_train and not has_eval_data
            ),
            "load_best_model_at_end, metric_for_best_model and early_stopping_steps need eval_steps or eval_strategy": (
                self.chooses and self.do_train and self.eval_schedule == "no"
            ),
            "load_best_model_at_end needs checkpoints, and save_strategy is no": (
                self.load_best_model_at_end and self.do_train and self.save_strategy == "no"
            ),
            f"do_predict and predict_with_generate need a model that answers, and stage is {self.stage}": (
                (self.do_predict or self.predict_with_generate) and not self.answers
            ),
            "compute_accuracy applies only to the stages sft and pt": self.compute_accuracy
            and not self.predicts_tokens,
            "Set train_on_prompt or mask_history, not both": self.train_on_prompt and self.mask_history,
            "train_on_prompt applies only to stage sft": self.train_on_prompt and self.stage != "sft",
            "dpo_label_smoothing applies only to pref_loss sigmoid": misplaced_smoothing,
            "save_strategy best needs metric_for_best_model": self.save_strategy == "best" and not self.chooses,
            "streaming needs max_steps": self.streaming and self.do_train and self.max_steps <= 0,
        }
        mistakes |= self._method_mistakes() | self._dividing_mistakes()
        if made := [f"{message}." for message, is_made in mistakes.items() if is_made]:
            raise ValueError("\n".join(made))
        return self

    def _method_mistakes(self) -> dict[str, Any]:
        is_whole, bits = self.finetuning_type != "lora", self.quantization_bit
        return {
            "adapter_name_or_path needs finetuning_type lora, or create_new_adapter to merge it": (
                self.kept_adapter and is_whole
            ),
            "quantization_bit needs finetuning_type lora, since 4-bit weights cannot train": (
                bits and is_whole and self.do_train
            ),
            "quantization_bit does not work with deepspeed. Remove deepspeed, and engine: fsdp shards the model": (
                bits and self.deepspeed and self.do_train
            ),
            "With quantization_bit, an adapter cannot be merged, since 4 bits would lose most of it. Name one adapter "
            "and leave out create_new_adapter": bits and self.merged_adapters,
            f"optim {self.optim} needs engine: replicated, without deepspeed or expert_parallel_size, since shards "
            "would be rounded in other blocks. For those, use adamw_torch": (
                self.is_8_bit and (self.engine_name != "replicated" or self.expert_parallel_size > 1)
            ),
            "vit_lr and aligner_lr need a learning_rate above 0, whose schedule they follow": (
                (self.vit_lr or self.aligner_lr) and not self.learning_rate
            ),
        }

    def _dividing_mistakes(self) -> dict[str, Any]:
        key = "tensor_parallel_size" if (by_tensor := self.tensor_parallel_size > 1) else "pipeline_parallel_size"
        mistakes = {
            f"{key} does not work with deepspeed. Remove deepspeed, and FSDP shards the model": self.deepspeed,
            f"{key} needs a fixed sequence_parallel_size": not self.sp_size,
            f"{key} does not work with do_predict or predict_with_generate. Run mmsp predict after training": (
                (self.do_predict or self.predict_with_generate) and not self.only_predicts
            ),
            f"{key} does not work with 4-bit weights or an 8-bit optim, since shares would be rounded in other blocks. "
            "pipeline_parallel_size does": by_tensor
            and (self.quantization_bit or self.ref_model_quantization_bit or self.is_8_bit),
        }
        return mistakes if self.parallel_sizes.per_model > 1 else {}

    def _mode_mistakes(self) -> dict[str, Any]:
        mode, name, size, members = self.mode(), self.sequence_parallel_mode, self.sp_size, self.ulysses_size
        is_uneven = size and members and members * (self.sequence_parallel_ring_degree or size // members) != size
        is_fp32 = not (self.bf16 or self.pure_bf16 or self.fp16)
        product = "sequence_parallel_ulysses_degree times sequence_parallel_ring_degree"
        return {
            f"{product} must be sequence_parallel_size": mode.takes_ulysses_size and is_uneven,
            f"{name} gives wrong gradients in fp32. Set bf16, or use zigzag-ring": is_fp32 and not mode.exact_in_fp32,
            f"{name} needs a fixed sequence_parallel_size": not size and not mode.adapts,
        }

    def stated(self) -> dict[str, Any]:
        """The keys that were set, as plain values."""
        return self.model_dump(mode="json", exclude_unset=True)

    def states(self, key: str) -> bool:
        """Whether the config gives the key a value. `enable_thinking: auto` leaves the choice open."""
        return key in self.model_fields_set and (key, getattr(self, key)) != ("enable_thinking", "auto")

    def with_values(self, values: dict[str, Any]) -> Self:
        """Returns a copy with these values, which must have their keys' types. Only those that differ count as set."""
        return self.model_copy(update={key: value for key, value in values.items() if value != getattr(self, key)})

    def as_stated_by(self, stated: "Config") -> "Config":
        """Returns a copy in which only the keys that the user wrote count as set, which is what notices are about."""
        copy = Config.model_construct(stated.model_fields_set, **dict(self))
        copy._notices = stated.foreign_notices
        return copy

    def require(self, *names: str) -> None:
        if missing := [name for name in names if not getattr(self, name)]:
            raise UserError(f"The config lacks {' and '.join(missing)}. See --help.")
