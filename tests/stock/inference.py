"""What a user of a result gets from `transformers`, with its base's arguments. Nothing here comes from mmsp.

As a script it does that for several results, in whichever release of `transformers` is first on the path.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from PIL import Image
from transformers.video_utils import load_video

QUESTION = "What happens?"


def _load(folder, base, kind):
    options = {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
    is_adapter = (folder / "adapter_config.json").exists()
    if (folder / "base_config.json").exists():
        options["config"] = transformers.AutoConfig.from_pretrained(folder / "base_config.json")
    model, info = kind.from_pretrained(base if is_adapter else folder, **options)
    assert not info["missing_keys"], info
    return PeftModel.from_pretrained(model, folder) if is_adapter else model


@torch.no_grad()
def observe(folder, base, media):
    folder, seen = Path(folder), {}
    is_vl = "vision_config" in json.loads((Path(base) / "config.json").read_text())
    processor = (transformers.AutoProcessor if is_vl else transformers.AutoTokenizer).from_pretrained(folder)
    tokenizer = getattr(processor, "tokenizer", processor)
    content = [{"type": "video"}, {"type": "image"}, {"type": "text", "text": QUESTION}] if is_vl else QUESTION
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if is_vl:
        frames, metadata = load_video(f"{media}/clip.mp4", backend="pyav")  # All of them.
        chosen = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": True}
        picture = Image.open(f"{media}/picture.png")
        inputs = processor(text=[text], images=[picture], **chosen)
        seen["grids"] = [torch.as_tensor(inputs[f"{kind}_grid_thw"])[0].tolist() for kind in ("video", "image")]
        text = tokenizer.decode(inputs["input_ids"][0]).replace("<|video_pad|>", "").replace("<|image_pad|>", "")
    model = _load(
        folder, base, transformers.AutoModelForImageTextToText if is_vl else transformers.AutoModelForCausalLM
    )
    stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    return seen | {
        "prompt": text,
        "end": tokenizer.eos_token,
        "stops": tokenizer.convert_ids_to_tokens(stops),
        "logits": model(input_ids=torch.arange(200)[None]).logits[0, -1].tolist(),
    }


if __name__ == "__main__":
    print(json.dumps([transformers.__version__, [observe(*case) for case in json.loads(sys.argv[1])]]))
