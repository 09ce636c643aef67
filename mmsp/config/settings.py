"""A whole config: all the keys, what follows from them, and the combinations that make no sense."""

from typing import Any, Self

from pydantic import PrivateAttr, model_validator

from mmsp.config.keys import (
    CommandKeys,
    DataKeys,
    MediaKeys,
    MethodKeys,
    ModelKeys,
    OptimizerKeys,
    OutputKeys,
    ParallelKeys,
    PreferenceKeys,
)
from mmsp.config.notices import find_notices
from mmsp.errors import UserError


class Config(
    CommandKeys, OutputKeys, ParallelKeys, PreferenceKeys, OptimizerKeys, MediaKeys, DataKeys, MethodKeys, ModelKeys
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

    @property
    def predicts_tokens(self) -> bool:
        """Otherwise it is a preference stage."""
        return self.stage in ("sft", "pt")

    @property
    def packs(self) -> bool:
        wanted = self.neat_packing or (self.stage == "pt" if self.packing is None else self.packing)
        return wanted and self.predicts_tokens

    @property
    def sp_size(self) -> int:
        """With `auto` counting as 1."""
        return 1 if self.sequence_parallel_size == "auto" else self.sequence_parallel_size

    @property
    def is_auto(self) -> bool:
        return self.sequence_parallel_size == "auto"

    @property
    def recomputes(self) -> bool:
        return self.offloads or (self.gradient_checkpointing and not self.disable_gradient_checkpointing)

    @property
    def offloads(self) -> bool:
        return self.offload_activations or self.save_memory

    def batch_size(self, world_size: int) -> int:
        rows_per_group = self.per_device_train_batch_size * self.gradient_accumulation_steps
        return self.global_batch_size or rows_per_group * world_size // self.sp_size

    @property
    def shares(self) -> bool:
        return self.share_prefix and self.sequence_parallel_mode != "ring-flash-attn"

    @property
    def team_size(self) -> int | None:
        """USP's Ulysses degree, if the config gives it."""
        ring = self.sequence_parallel_ring_degree
        return self.sequence_parallel_ulysses_degree or (ring and max(1, self.sp_size // ring))

    @property
    def engine_name(self) -> str:
        if self.deepspeed:
            return "deepspeed"
        return self.engine or ("replicated" if self.finetuning_type == "lora" else "fsdp")

    @property
    def eval_schedule(self) -> str:
        return self.eval_strategy or ("steps" if self.eval_steps else "no")

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind in ("image", "video"):
            least, most = getattr(self, f"{kind}_min_pixels"), getattr(self, f"{kind}_max_pixels")
            if least > most and f"{kind}_min_pixels" in self.model_fields_set:
                raise ValueError(f"{kind}_min_pixels ({least}) is above {kind}_max_pixels ({most})")
        evaluates = self.do_eval or self.eval_schedule != "no" or not self.do_train
        sp_size, team, ring = self.sp_size, self.team_size, self.sequence_parallel_ring_degree
        half = self.bf16 or self.pure_bf16
        mistakes = {
            "sequence_parallel_ulysses_degree times sequence_parallel_ring_degree must be sequence_parallel_size": (
                self.sequence_parallel_mode == "usp"
                and not self.is_auto
                and team
                and team * (ring or sp_size // team) != sp_size
            ),
            "ring-flash-attn gives wrong gradients in fp32. Set bf16, or use zigzag-ring": (
                self.sequence_parallel_mode == "ring-flash-attn" and not (half or self.fp16)
            ),
            "interleave_probs needs one number for each dataset": self.interleave_probs
            and len(self.interleave_probs) != len(self.dataset),
            "interleave_probs needs mix_strategy interleave_under or interleave_over": self.interleave_probs
            and self.mix_strategy == "concat",
            "ring-flash-attn needs a fixed sequence_parallel_size": self.is_auto
            and self.sequence_parallel_mode == "ring-flash-attn",
            "sequence_parallel_ring_degree needs a fixed sequence_parallel_size": self.is_auto and ring,
            "Set bf16 or fp16, not both": half and self.fp16,
            "fp16 needs the loss scaling of the deepspeed engine. Set deepspeed, or use bf16": self.fp16
            and not self.deepspeed,
            "The key deepspeed and engine: deepspeed go together": self.engine
            and (self.engine == "deepspeed") != bool(self.deepspeed),
            "fsdp_offload needs engine: fsdp": self.fsdp_offload and self.engine_name != "fsdp",
            "Set eval_dataset or val_size, not both": self.eval_dataset and self.val_size,
            "Evaluation (do_eval, eval_strategy, eval_steps, or do_train false) needs eval_dataset or val_size": (
                evaluates and not (self.eval_dataset or self.val_size)
            ),
            "Set train_on_prompt or mask_history, not both": self.train_on_prompt and self.mask_history,
            "train_on_prompt applies only to stage sft": self.train_on_prompt and self.stage != "sft",
            "dpo_label_smoothing applies only to pref_loss sigmoid": self.dpo_label_smoothing
            and self.pref_loss != "sigmoid",
            "adapter_name_or_path needs finetuning_type lora": self.adapter_name_or_path
            and self.finetuning_type != "lora",
        }
        for message, made in mistakes.items():
            if made:
                raise ValueError(message)
        return self

    def stated(self) -> dict[str, Any]:
        """The keys that were set, as plain values."""
        return self.model_dump(mode="json", exclude_unset=True)

    def require(self, *keys: str) -> None:
        if missing := [key for key in keys if not getattr(self, key)]:
            raise UserError(f"The config lacks {' and '.join(missing)}. See --help.")

    def check_world(self, size: int) -> None:
        if size % self.sp_size:
            raise UserError(
                f"sequence_parallel_size {self.sequence_parallel_size} does not divide the world of {size} ranks."
            )
