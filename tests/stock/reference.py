"""The truth: unmodified `transformers` on one process, one whole sample at a time. Nothing here comes from mmsp."""

import re
from functools import cache
from types import SimpleNamespace
from unittest import mock

import av
import numpy as np
import torch
from PIL import Image
from qwen_vl_utils import vision_process
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer


def load(folder, dtype=torch.float32, **options):
    is_vl = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if is_vl else AutoModelForCausalLM
    model, info = kind.from_pretrained(folder, dtype=dtype, use_kernels=False, output_loading_info=True, **options)
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    return model


def all_frames(path):
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return frames, float(container.streams.video[0].average_rate)


def _sampled(path, **options):
    """The frames that qwen-vl-utils chooses, as [frames, 3, height, width], and its metadata for the processor."""
    frames, rate = all_frames(path)
    video = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    if len(frames) < vision_process.FPS_MIN_FRAMES:
        # It refuses one frame and drops one of three. The processor takes all, and fills the last pair itself.
        return video, {"total_num_frames": len(frames), "fps": rate, "frames_indices": list(range(len(frames)))}
    # PyAV decodes for it: torchvision no longer reads videos, and decord returns wrong frames from some AVI files.
    decoder = SimpleNamespace(read_video=lambda *_, **__: (video, None, {"video_fps": rate}))
    read = vision_process.VIDEO_READER_BACKENDS["torchvision"]
    with mock.patch.object(vision_process, "io", decoder):
        chosen, metadata, _ = read({"video": str(path), "max_frames": 128} | options)
    return chosen, metadata


def _resized(frames, size):
    shape = vision_process.smart_resize(*frames.shape[2:], 32, size["shortest_edge"], size["longest_edge"])
    return resize(frames, shape, InterpolationMode.BICUBIC, antialias=True)


@cache
def load_processor(folder):
    is_vl = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    return (AutoProcessor if is_vl else AutoTokenizer).from_pretrained(folder)


def model_inputs(folder, row, media_dir=None, last_only=False, **template_options):
    """The checkpoint's own processor on a row with `messages`, at mmsp's default limits, and `labels`."""
    processor = load_processor(folder)
    tokenizer = getattr(processor, "tokenizer", processor)
    text = processor.apply_chat_template(row["messages"], tokenize=False, **template_options)
    text = re.sub("<(image|video)>", r"<|vision_start|><|\1_pad|><|vision_end|>", text)
    media = {}
    if row.get("images"):
        media["images"] = [Image.open(media_dir / name) for name in row["images"]]
        media["images_kwargs"] = {"size": {"shortest_edge": 32 * 32, "longest_edge": 768 * 768}}
    if row.get("videos"):
        sampled = [_sampled(media_dir / name, fps=row.get("fps", 2)) for name in row["videos"]]
        media["videos"], metadata = map(list, zip(*sampled, strict=True))
        size = {"shortest_edge": 16 * 16, "longest_edge": row.get("max_pixels", 256 * 256)}
        if "Qwen3" in type(processor).__name__:
            # Its processor limits a video's frames together. qwen-vl-utils, which Qwen's examples use, limits each.
            media["videos"] = [_resized(frames, size) for frames in media["videos"]]
            size = {"shortest_edge": 1, "longest_edge": 2**40}
        media["videos_kwargs"] = {"size": size, "do_sample_frames": False, "video_metadata": metadata}
    inputs = dict(processor(text=[text], return_tensors="pt", **media))
    inputs.pop("video_metadata", None)
    ids = inputs["input_ids"][0].tolist()
    header, end = tokenizer.encode("<|im_start|>assistant\n"), tokenizer.convert_tokens_to_ids("<|im_end|>")
    starts = [at + len(header) for at in range(len(ids)) if ids[at : at + len(header)] == header]
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    for start in starts[-1:] if last_only else starts:
        stop = ids.index(end, start) + 2
        inputs["labels"][0, start:stop] = inputs["input_ids"][0, start:stop]
    return inputs


def log_probability(model, inputs):
    """The sum over the supervised tokens, and their count."""
    labels = inputs["labels"][0, 1:]
    logits = model(**{key: value for key, value in inputs.items() if key != "labels"}, use_cache=False).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum"), int((labels != -100).sum())


def sft_loss(model, batch):
    sums, counts = zip(*(log_probability(model, inputs) for inputs in batch), strict=True)
    return -sum(sums) / sum(counts)


def gradients(model, loss):
    loss.backward()
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
    }


def sft(folder, rows, media_dir=None):
    """The loss and the gradients of one step on `rows`."""
    model = load(folder)
    loss = sft_loss(model, [model_inputs(folder, row, media_dir) for row in rows])
    return loss.item(), gradients(model, loss)


def load_with_adapter(folder, adapter, dtype=torch.float32):
    from peft import PeftModel

    return PeftModel.from_pretrained(load(folder, dtype), adapter, is_trainable=True)


def make_adapter(folder, adapter, targets=r".*\.(q_proj|v_proj|down_proj|qkv)"):
    """Made by peft itself, with both matrices random so that both have gradients."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(5)
    get_peft_model(
        load(folder), LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    ).save_pretrained(adapter)
    return adapter


def with_frozen_table(step):
    loss, gradients = step
    assert not any(gradient.any() for name, gradient in gradients.items() if ".indexer." in name)
    return loss, {name: gradient * ("ngram_embedding" not in name) for name, gradient in gradients.items()}
