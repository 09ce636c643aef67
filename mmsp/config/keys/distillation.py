"""The keys of distillation and of its teacher, with ms-swift's names and defaults."""

from typing import ClassVar

from mmsp.config.keys.fields import Bits, Keys, Names, announced, fixed, free, location
from mmsp.config.keys.online import OnlineKeys


class GkdKeys(OnlineKeys):
    title: ClassVar[str] = "Distillation"

    lmbda: float = announced(
        0.5,
        "The share of the steps that train on the student's own completions, and not on the dataset's answers. At 0 "
        "the teacher runs before training and is then freed.",
        ge=0,
        le=1,
    )
    sft_alpha: float = announced(0.0, "The weight of an added SFT loss, in the steps on the dataset's answers.", ge=0)
    gkd_logits_topk: int | None = fixed(
        None, "Compare the two models on only this many of the teacher's likeliest tokens. Default: on all.", ge=2
    )


class TeacherKeys(Keys):
    title: ClassVar[str] = "The teacher"

    teacher_model: str | None = location(
        None, "The teacher, named as in `model_name_or_path`. Default: the model that the run starts as."
    )
    teacher_model_revision: str | None = location(None, "The branch, tag or commit of `teacher_model` on the Hub.")
    teacher_adapters: Names = location((), "Adapters on top of `teacher_model`, or else of `model_name_or_path`.")
    teacher_quantization_bit: Bits | None = fixed(
        None, "4 holds the teacher's decoder in 4 bits. Default: as the teacher was trained."
    )
    offload_teacher_model: bool = free(
        False, "Keep the teacher's decoder in host memory, and bring one layer at a time to the GPU."
    )
    teacher_video_fps: float | None = fixed(None, "`video_fps` for the teacher. Default: the student's.", gt=0)
    teacher_video_maxlen: int | None = fixed(None, "`video_maxlen` for the teacher. Default: the student's.", ge=2)
    teacher_video_max_pixels: int | None = fixed(
        None, "`video_max_pixels` for the teacher. Default: the student's.", ge=1
    )
    teacher_cutoff_len: int | None = fixed(
        None,
        "The most tokens in the teacher's prompt. Default: `cutoff_len`, times as many more frames and pixels as the "
        "teacher may see.",
        ge=2,
    )
    teacher_kl_coef: float | None = fixed(
        None,
        "In stage grpo, a token's advantage gains this times the teacher's log-probability less the policy's. "
        "Default: 1 if `teacher_model` or `teacher_adapters` is set, and else 0.",
        ge=0,
    )

    @property
    def names_a_teacher(self) -> bool:
        return bool(self.teacher_model or self.teacher_adapters)

    @property
    def teacher_weight(self) -> float:
        """The value of `teacher_kl_coef` that holds."""
        if self.teacher_kl_coef is None:
            return 1.0 if self.names_a_teacher else 0.0
        return self.teacher_kl_coef
