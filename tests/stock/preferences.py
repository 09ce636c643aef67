"""Preference data, and each preference loss written out on its own."""

import torch
from torch.nn.functional import logsigmoid

from stock import reference
from support.data import chat

PAIR_COLUMNS = {"ranking": True, "columns": {"chosen": "chosen", "rejected": "rejected"}}


def pair(*texts, **columns):
    *prompt, chosen, rejected = texts
    answers = {"chosen": chosen, "rejected": rejected}
    return chat(*prompt, **columns) | {name: {"role": "assistant", "content": text} for name, text in answers.items()}


TEXT_PAIRS = [
    pair("Tell me about rivers. " * 5, "They run.", "And lakes?", "They stay where they are.", "They fly."),
    pair("Hi", "Hello there", "Hello you, and go away at once, please. " * 3),
]
MEDIA_PAIRS = [
    pair("<video>What happens?", "Noise flickers.", "A cat.", videos=["long.mp4"]),
    pair(
        "<image>Does it match <video>?",
        "No.",
        "No.",
        images=["large.png"],
        videos=["short.mkv"],
        rejected_videos=["three.mp4"],
    ),
    TEXT_PAIRS[0],
]


def sides(folder, row, media):
    for side, videos in (("chosen", row.get("videos")), ("rejected", row.get("rejected_videos", row.get("videos")))):
        yield reference.model_inputs(
            folder, row | {"messages": [*row["messages"], row[side]], "videos": videos}, media, True
        )


def pair_loss(
    model, frozen, inputs, pref_loss="sigmoid", pref_beta=0.1, pref_ftx=0, dpo_label_smoothing=0, simpo_gamma=0.5
):
    """One pair's loss and reward margin."""
    (c, c_count), (r, r_count) = (reference.log_probability(model, side) for side in inputs)
    with torch.no_grad():
        c_ref, r_ref = (reference.log_probability(frozen, side)[0] for side in inputs)
    beta, token_loss = pref_beta, -c / c_count
    if pref_loss in ("ipo", "orpo", "simpo"):
        c, r, c_ref, r_ref = c / c_count, r / r_count, c_ref / c_count, r_ref / r_count
    h = (c - c_ref) - (r - r_ref)
    a, b = beta * (c - c_ref), beta * (r - r_ref)
    loss = {
        "sigmoid": lambda: (
            -(1 - dpo_label_smoothing) * logsigmoid(beta * h) - dpo_label_smoothing * logsigmoid(-beta * h)
        ),
        "hinge": lambda: (1 - beta * h).clamp(min=0),
        "ipo": lambda: (h - 1 / (2 * beta)) ** 2,
        "orpo": lambda: -c - beta * logsigmoid(torch.logit(c.exp()) - torch.logit(r.exp())),
        "simpo": lambda: -logsigmoid(beta * (c - r) - simpo_gamma),
        "nca_pair": lambda: -logsigmoid(a) - logsigmoid(-a) / 2 - logsigmoid(-b) / 2,
    }[pref_loss]()
    return loss + pref_ftx * token_loss, beta * (c - r if pref_loss in ("orpo", "simpo") else h).item()


def dpo(model, frozen, folder, rows, media=None, **keys):
    """The loss and gradients of one step, and the mean reward margin."""
    losses, margins = zip(
        *(pair_loss(model, frozen, list(sides(folder, row, media)), **keys) for row in rows), strict=True
    )
    loss = sum(losses) / len(rows)
    return (loss.item(), reference.gradients(model, loss)), sum(margins) / len(rows)
