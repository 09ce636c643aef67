"""Works out the command that starts vLLM so that a model sees what it saw in training."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmsp.config import Config
from mmsp.config.effects import INPUT_SETTINGS
from mmsp.data.encoding import vision_rules
from mmsp.errors import UserError
from mmsp.serving.served_model import recorded_settings
from mmsp.serving.vllm_plugin import NAME
from mmsp_models.weights.source import Source
from mmsp_processors.media.rules import FRAMES_PER_PAIR, VisionRules

_LOOPBACK = "127.0.0.1"
_SEVERAL_NODES = ("--nnodes", "--data-parallel-address", "--distributed-executor-backend", "--headless")
_USUAL_BATCH_TOKENS = 8192
# For these, vLLM takes the model's original length to be four times what it is, which moves YaRN's ramp.
_WRONG_YARN = ("qwen2_vl", "qwen2_5_vl")
_YARN_ERROR = 4
_YARN_BETAS = {"beta_fast": 32, "beta_slow": 1}
# vLLM counts a video's pixels twice, in float32 and with three colours.
_BYTES_PER_PIXEL = 2 * 4 * 3
_USUAL_PREPROCESSING_BYTES = 715_827_880
_DOWNLOAD_MEGABYTES = 8192
_DOWNLOAD_SECONDS = 600


@dataclass(frozen=True)
class VllmCommand:
    variables: dict[str, str]
    arguments: list[str]  # Those after `vllm`.

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, "vllm", shlex.join(self.arguments)])


def vllm_command(config: Config, source: Source, name: str, passed: Sequence[str]) -> VllmCommand:
    """`source` is a whole model, and `config` has its settings. The user's own flags in `passed` have the last word."""
    rules = vision_rules(source)
    flags: dict[str, Any] = {
        "--served-model-name": name,
        "--host": _LOOPBACK,
        "--tokenizer-mode": NAME,
        "--generation-config": "vllm",
        "--override-generation-config": _sampling(config),
        "--additional-config": _settings(config, source),
        "--hf-overrides": _config_overrides(config, source),
        "--allowed-local-media-path": config.media_dir,
    }
    variables = {"VLLM_NO_USAGE_STATS": "1"}
    if not any(_flag_name(argument) in _SEVERAL_NODES for argument in passed):
        variables |= {"VLLM_HOST_IP": _LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    if rules:
        flags |= _media_flags(config, source, rules)
        variables |= _media_variables(config, rules)
    return VllmCommand(variables, ["serve", source.name, *_merged(flags, passed)])


def _sampling(config: Config) -> dict[str, Any]:
    """A request that states nothing is answered as `mmsp predict` would."""
    sampling: dict[str, Any] = {"temperature": 0}
    if config.samples:
        sampling = config.model_dump(include={"temperature", "top_p", "top_k"})
    stated = {key for key in ("repetition_penalty", "max_new_tokens") if config.states(key)}
    return sampling | config.model_dump(include=stated)


def _settings(config: Config, source: Source) -> dict[str, Any]:
    """Returns the settings that the plug-in would not find in the model's folder."""
    recorded = recorded_settings(source.folder)
    settings = config.model_dump(mode="json", include=set(INPUT_SETTINGS))
    others = {key: value for key, value in settings.items() if key not in recorded or recorded[key] != value}
    return {NAME: others} if others else {}


def _config_overrides(config: Config, source: Source) -> dict[str, Any]:
    text = source.config.get_text_config()
    rope = text.rope_parameters
    overrides: dict[str, Any] = {}
    if rope["rope_type"] == "yarn" and source.config.model_type in _WRONG_YARN:
        betas = {name: _YARN_ERROR * (rope.get(name) or usual) for name, usual in _YARN_BETAS.items()}
        overrides["rope_parameters"] = rope | betas
    # A video has far fewer positions than tokens, so a run may pass the model's length without any scaling.
    longest = config.cutoff_len + config.max_new_tokens
    if rope["rope_type"] == "default" and longest > text.max_position_embeddings:
        overrides["max_position_embeddings"] = longest
    return {"text_config": overrides} if overrides and text is not source.config else overrides


def _largest_item(config: Config, rules: VisionRules) -> int:
    """Returns the most tokens that one image or video has under the model's limits."""
    video_pixels = config.video_maxlen // FRAMES_PER_PAIR * config.video_max_pixels
    return min(config.cutoff_len, max(video_pixels, config.image_max_pixels) // rules.token_side**2)


def _media_flags(config: Config, source: Source, rules: VisionRules) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    tokens = _largest_item(config, rules)
    if tokens > _USUAL_BATCH_TOKENS // 4:  # vLLM encodes a video in one step, and refuses one that exceeds a step.
        flags["--max-num-batched-tokens"] = str(max(tokens, _USUAL_BATCH_TOKENS))
    if rules.steps_per_second is not None:
        (architecture,) = source.config.architectures
        flags["--model-class-overrides"] = {architecture: "mmsp.serving.vllm_qwen2_5_vl:Qwen25VL"}
    return flags


def _media_variables(config: Config, rules: VisionRules) -> dict[str, str]:
    """vLLM's limits on a request's media are made for short clips."""
    variables = {
        "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": _DOWNLOAD_MEGABYTES,
        "VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB": _DOWNLOAD_MEGABYTES,
        "VLLM_VIDEO_FETCH_TIMEOUT": _DOWNLOAD_SECONDS,
    }
    pixel_bytes = config.cutoff_len * FRAMES_PER_PAIR * rules.token_side**2 * _BYTES_PER_PIXEL
    if pixel_bytes > _USUAL_PREPROCESSING_BYTES:
        variables["VLLM_MAX_MEDIA_PREPROCESSING_BYTES"] = pixel_bytes
    return {name: str(value) for name, value in variables.items()}


def _flag_name(argument: str) -> str:
    """vLLM also takes a flag with underscores, and one with its value after an equals sign."""
    return argument.partition("=")[0].replace("_", "-") if argument.startswith("--") else ""


def _merged(flags: Mapping[str, Any], passed: Sequence[str]) -> list[str]:
    """Returns the flags that have a value, and then the user's. A mapping that both give has the entries of both."""
    own = {name: value for name, value in flags.items() if value}
    theirs = []
    waiting = list(passed)
    while waiting:
        argument = waiting.pop(0)
        name, dot, _ = _flag_name(argument).partition(".")
        if not isinstance(own.get(name), dict):
            own.pop(name, None)
            theirs.append(argument)
        elif dot:
            raise UserError(f"mmsp sets {name} too, so give yours as one JSON object, which is then merged with it.")
        else:
            text = argument.partition("=")[2] or (waiting.pop(0) if waiting else "")
            own[name] = _with_entries(own[name], _read_object(name, text))
    arguments = []
    for name, value in own.items():
        arguments += [name, json.dumps(value) if isinstance(value, dict) else value]
    return arguments + theirs


def _read_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise UserError(f"{name} must be followed by a JSON object.")
    return value


def _with_entries(own: Any, theirs: Any) -> Any:
    if not (isinstance(own, dict) and isinstance(theirs, dict)):
        return theirs
    return own | {key: _with_entries(own.get(key), value) for key, value in theirs.items()}
