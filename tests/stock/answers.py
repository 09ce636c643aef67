"""What unmodified `transformers` answers, one row at a time."""

import torch

from stock import reference


def prompt_inputs(folder, row, media_dir=None):
    """The processor's inputs for a row, up to its last answer."""
    inputs = reference.model_inputs(folder, row, media_dir, last_only=True)
    whole, length = inputs["input_ids"].shape, int((inputs.pop("labels")[0] != -100).nonzero()[0])
    by_token = ("input_ids", "attention_mask", "mm_token_type_ids")
    assert all(inputs[name].shape == whole for name in by_token if name in inputs)
    return {name: value[:, :length] if name in by_token else value for name, value in inputs.items()}


def greedy(model, folder, row, media_dir=None, max_new_tokens=12, **options):
    """The new tokens, and the logits that each was chosen from."""
    inputs = prompt_inputs(folder, row, media_dir)
    options |= {"max_new_tokens": max_new_tokens, "output_logits": True, "return_dict_in_generate": True}
    output = model.eval().generate(**inputs, do_sample=False, **options)
    return output.sequences[0, inputs["input_ids"].size(1) :].tolist(), torch.cat(output.logits)


def text(folder, tokens, skip_special_tokens=True):
    return reference.load_processor(folder).decode(tokens, skip_special_tokens=skip_special_tokens)
