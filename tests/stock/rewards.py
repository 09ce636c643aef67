"""A reward model's value of a dialogue, from unmodified `transformers`."""

import torch
from safetensors.torch import load_file, save_file

from stock import reference


def add_value_head(folder, width, seed=0):
    weight = torch.randn(1, width, generator=torch.Generator().manual_seed(seed)) / 10
    save_file(
        {"v_head.summary.weight": weight, "v_head.summary.bias": torch.ones(1)}, folder / "value_head.safetensors"
    )
    return folder


@torch.no_grad()
def reward(model, head_folder, inputs):
    head = load_file(head_folder / "value_head.safetensors")
    last = model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1]
    return (last @ head["v_head.summary.weight"][0] + head["v_head.summary.bias"]).item()


def reward_of_row(folder, row, media):
    return reward(reference.load(folder), folder, reference.model_inputs(folder, row, media))
