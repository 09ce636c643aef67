"""Runs a trial's teacher in unmodified `transformers`, and computes distillation's loss from whole logits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmsp.commands import assembly
from mmsp.commands.frozen.teacher_inputs import TeacherInputs, read_teacher
from mmsp.commands.results.finding import find_start
from mmsp.commands.verify.stock_model import load_plain
from mmsp.commands.verify.stock_passes import answer_logits, score_answer
from mmsp.config import Config
from mmsp.data.encoding import vision_rules
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.stream import Record


def read_trial_teacher(config: Config) -> TeacherInputs:
    return read_teacher(find_start(config), assembly.open_source(config), home=Path(config.output_dir).parent)


@dataclass(frozen=True)
class StockTeacher:
    model: Any
    rules: VisionRules | None
    inputs: TeacherInputs

    @classmethod
    def beside(cls, student: Any, config: Config) -> "StockTeacher":
        inputs = read_trial_teacher(config)
        source = assembly.open_source(inputs.found.config)
        model = load_plain(source, assembly.find_adapter(inputs.found.config), student.dtype)
        return cls(model.to(student.device), vision_rules(source), inputs)

    @torch.no_grad()
    def logits(self, record: Record) -> list[Tensor]:
        """Returns [tokens, words] for each of the record's answers."""
        streams = self.inputs.rows.seen(record).streams
        return [answer_logits(self.model, stream, self.rules)[:, : self.inputs.words] for stream in streams]

    @torch.no_grad()
    def scores(self, record: Record, temperature: float) -> list[Tensor]:
        streams = self.inputs.rows.seen(record).streams
        return [score_answer(self.model, stream, self.rules, temperature) for stream in streams]


def divergence(student: Tensor, teacher: Tensor, beta: float, top_k: int | None) -> Tensor:
    """Returns the sum over the tokens, from logits after the temperature."""
    student = student[:, : teacher.size(1)]
    if top_k:
        teacher, chosen = teacher.topk(min(top_k, teacher.size(1)))
        student = student.gather(1, chosen)
    student = student.log_softmax(1)
    teacher = teacher.log_softmax(1)

    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return torch.nn.functional.kl_div(log_q, log_p, reduction="sum", log_target=True)

    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    weights = student.new_tensor([1 - beta, beta]).log()
    mixture = torch.logaddexp(student + weights[0], teacher + weights[1])
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
