"""Runs unmodified `transformers` on one whole stream, with its own positions."""

from typing import Any

import torch
from torch import Tensor

from mmsp_processors.media.pixels import load_patches, normalise
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.sample import make_sample
from mmsp_processors.samples.stream import Stream

_PIXEL_ARGUMENTS = {"image": "pixel_values", "video": "pixel_values_videos"}


def answer_logits(model: Any, stream: Stream, rules: VisionRules | None) -> Tensor:
    """Returns fp32 [tokens, vocabulary], which predict the answer that ends the stream."""
    ids = torch.from_numpy(make_sample(stream, answer=0, rules=rules).ids)
    start = len(ids) - stream.targets
    # The model would take a sampled media token for the place of features, so only its embedding gets to see that id.
    shown = ids.clone()
    if rules:
        is_media = torch.isin(ids[start:], torch.tensor([rules.image_token_id, rules.video_token_id]))
        shown[start:][is_media] = 0
    inputs = {name: tensor.to(model.device) for name, tensor in model_inputs(stream, shown, rules).items()}
    ids = ids.to(model.device)
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids[None],)):
        logits = model(**inputs, use_cache=False, logits_to_keep=stream.targets + 1).logits[0, :-1]
    return logits.float()


def score_answer(model: Any, stream: Stream, rules: VisionRules | None, temperature: float) -> Tensor:
    """Returns the log-probability of each token of that answer, on the host."""
    return log_probabilities(answer_logits(model, stream, rules) / temperature, stream).cpu()


def log_probabilities(logits: Tensor, stream: Stream) -> Tensor:
    targets = torch.from_numpy(stream.text_ids[stream.supervised]).long().to(logits.device)
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def model_inputs(stream: Stream, ids: Tensor, rules: VisionRules | None) -> dict[str, Tensor]:
    """Returns the arguments that the stock processor would give the model, as a batch of one."""
    inputs = {"input_ids": ids[None]}
    if rules is None or not stream.media_spans:
        return inputs
    token_types = torch.zeros_like(ids)
    token_types[ids == rules.image_token_id] = 1
    token_types[ids == rules.video_token_id] = 2
    inputs["mm_token_type_ids"] = token_types[None]
    for kind, argument in _PIXEL_ARGUMENTS.items():
        media = [span.media for span in stream.media_spans if span.media.kind == kind and span.offset == 0]
        if not media:
            continue
        patches = torch.cat([load_patches(item, range(item.frame_pairs), rules) for item in media])
        inputs[argument] = normalise(patches, rules, torch.float32)
        clips = [(item, item.frame_pairs) for item in media]
        if not rules.timestamps:  # Subtitles cut a video into clips, each of which is a video for the stock model.
            clips = [(span.media, len(span.frame_pairs)) for span in stream.media_spans if span.media.kind == kind]
        grids = [(pairs, item.rows * rules.merge_size, item.columns * rules.merge_size) for item, pairs in clips]
        inputs[f"{kind}_grid_thw"] = torch.tensor(grids)
        if kind == "video" and rules.steps_per_second:
            inputs["second_per_grid_ts"] = torch.tensor([item.seconds_per_unit for item, _ in clips])
    return inputs
