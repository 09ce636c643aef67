"""Tiny checkpoints with their files spelt as Qwen publishes them, which is as transformers 4 wrote them."""

import json
import shutil

# Like Qwen's, it brings a system text of its own and knows `enable_thinking`.
TEMPLATE = (
    "{%- if messages[0].role != 'system' %}<|im_start|>system\nThe base's own.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_PROCESSORS = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor", "qwen3_vl": "Qwen3VLProcessor"}


def read(path):
    return json.loads(path.read_text())


def edit(path, **changes):
    path.write_text(json.dumps((read(path) if path.exists() else {}) | changes))


def _config(config, end):
    family, text = config["model_type"], config.pop("text_config", config)
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "eos_token_id": end}
    text.pop("layer_types", None)
    if vision := config.get("vision_config"):
        for key in ("rope_parameters", "model_type", "dtype"):
            vision.pop(key, None)
    if family == "qwen3_vl":
        return config | {"text_config": text | {"rope_scaling": rope}}
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]} if vision else None
    config = text | config | {"rope_scaling": scaling, "torch_dtype": "float32"}
    return {key: value for key, value in config.items() if key != "dtype"}


def publish(tiny, folder, template=TEMPLATE, repeated=False):
    """A Base checkpoint: its end token is `<|endoftext|>`.

    With `repeated`, a flat config is there again as `text_config`, as in fine-tunes saved by transformers 4.52 to 4.56.
    """
    folder.mkdir(parents=True)
    for name in ("model.safetensors", "tokenizer.json"):
        shutil.copy(tiny / name, folder)
    added = {token.pop("id"): token for token in read(tiny / "tokenizer.json")["added_tokens"]}
    end = next(number for number, token in added.items() if token["content"] == "<|endoftext|>")
    edit(folder / "config.json", **(config := _config(read(tiny / "config.json"), end)))
    if repeated:
        text = {key: value for key, value in config.items() if key not in ("vision_config", "model_type")}
        edit(folder / "config.json", text_config=text)
    edit(folder / "generation_config.json", eos_token_id=end, max_new_tokens=8)
    tokens = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    chat = {"chat_template": template} if template else {}
    edit(
        folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=added, **tokens, **chat
    )
    edit(folder / "special_tokens_map.json", **dict.fromkeys(tokens, added[end]))
    if processor := _PROCESSORS.get(config["model_type"]):
        stock = read(tiny / "processor_config.json")["image_processor"]
        pixels = {key: stock[key] for key in ("patch_size", "merge_size", "image_mean", "image_std")}
        pixels |= {"temporal_patch_size": 2, "processor_class": processor}
        if processor == "Qwen3VLProcessor":
            size = {"shortest_edge": 4096, "longest_edge": 25165824}
            video = {"size": size, "video_processor_type": "Qwen3VLVideoProcessor"}
            edit(folder / "video_preprocessor_config.json", **pixels, **video)
            image = {"size": size, "image_processor_type": "Qwen2VLImageProcessorFast"}
        else:
            # Fine-tunes of Qwen2.5-VL name a class of image processor that no longer exists.
            kind = processor.replace("Processor", "ImageProcessor")
            image = {"min_pixels": 3136, "max_pixels": 12845056, "image_processor_type": kind}
        edit(folder / "preprocessor_config.json", **pixels, **image)
        if chat:
            edit(folder / "chat_template.json", **chat)
    return folder
