"""Held-out accuracy of a model folder, in plain `transformers`."""

import json
from pathlib import Path

import av
import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mmsp.demo.task import COLOURS, QUESTION, RATE, SECONDS


@torch.no_grad()
def accuracy(model_folder: Path, data_folder: Path) -> float:
    """The share of clips for which the right colour is the likeliest of the colours."""
    model = AutoModelForImageTextToText.from_pretrained(model_folder)
    processor = AutoProcessor.from_pretrained(model_folder)
    question = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    names, right = list(COLOURS), []
    chosen = np.linspace(0, SECONDS * RATE - 1, SECONDS * 2).round().astype(int).tolist()
    for row in json.loads((data_folder / "colours_held_out.json").read_text()):
        with av.open(str(data_folder / row["videos"][0])) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        metadata = {"total_num_frames": len(frames), "fps": RATE, "frames_indices": chosen}
        as_they_are = {"do_sample_frames": False, "do_resize": False, "return_tensors": "pt"}
        inputs = processor(text=[prompt], videos=[frames[chosen]], video_metadata=[metadata], **as_they_are)
        inputs.pop("video_metadata", None)
        logits = model(**inputs).logits[0, -1, processor.tokenizer.convert_tokens_to_ids(names)]
        right.append(names[logits.argmax()] == row["conversations"][1]["value"])
    return sum(right) / len(right)
