"""Distillation with unmodified `transformers`, on each whole sample and whole logits. The loss is that of ms-swift."""

import torch
from torch.distributions import Categorical, kl_divergence

from stock import reference
from stock.answers import prompt_inputs
from stock.grpo import logits_of


def divergence(student, teacher, beta=0.5, top_k=None):
    """Returns each token's, in fp64, from logits after the temperature."""
    if top_k:
        teacher, chosen = teacher.topk(top_k)
        student = student.gather(1, chosen)
    student = Categorical(logits=student.double())
    teacher = Categorical(logits=teacher.double())
    if beta == 0:
        return kl_divergence(teacher, student)
    if beta == 1:
        return kl_divergence(student, teacher)
    mixture = Categorical(probs=beta * teacher.probs + (1 - beta) * student.probs)
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


def labels_of(folder, rows, media):
    """Returns each row's last answer as a line of `completions.jsonl`."""
    lines = []
    for number, row in enumerate(rows):
        labels = reference.model_inputs(folder, row, media, last_only=True)["labels"][0]
        lines.append({"row": number, "completion_ids": labels[labels != -100].tolist()})
    return lines


def step(student, teacher, media, lines, keys):
    """Returns the loss and the gradients on the answers in `lines`. Each model comes as (model, folder, rows)."""
    temperature = keys.get("temperature", 0.9)

    def logits(side, line):
        model, folder, rows = side
        return logits_of(model, prompt_inputs(folder, rows[line["row"]], media), line["completion_ids"])

    losses = []
    for line in lines:
        ours = logits(student, line)
        theirs = logits(teacher, line).detach()
        words = min(ours.size(1), theirs.size(1))
        tempered = [each[:, :words] / temperature for each in (ours, theirs)]
        of_labels = torch.nn.functional.cross_entropy(ours, torch.tensor(line["completion_ids"]), reduction="none")
        of_teacher = divergence(*tempered, keys.get("beta", 0.5), keys.get("gkd_logits_topk"))
        losses.append(of_teacher + keys.get("sft_alpha", 0) * of_labels)
    loss = torch.cat(losses).mean()
    return loss.item(), reference.gradients(student[0], loss)
