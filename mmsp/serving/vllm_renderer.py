"""vLLM's renderer for `--tokenizer-mode mmsp`, which gives a chat request the tokens and the frames of training.

A video loader alone could not, since it does not see the prompt, whose length decides how many frames fit `cutoff_len`.
"""

import asyncio
import base64
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import PlaceholderRange
from vllm.multimodal.media.base import MediaIO
from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaRequestDownloadBudget
from vllm.renderers.hf import HfRenderer

from mmsp.serving.served_model import ServedModel, ServedPrompt
from mmsp.serving.vllm_plugin import NAME
from mmsp_models.weights.source import Source
from mmsp_processors.errors import RowError

_AS_THEY_ARE = {"do_resize": False, "do_sample_frames": False}  # The stock processor only normalises and reorders.
# A request may state these, and no other argument of a chat template, with any value or with the listed one.
_FOLLOWED = ("tools", "enable_thinking", "tokenize")
_HARMLESS = {"add_generation_prompt": True, "continue_final_message": False, "reasoning_effort": "none"}


class _Undecoded(MediaIO):
    """Hands a file on as it is. A local one is not even read, so a long video takes no memory for its bytes."""

    def load_bytes(self, data: bytes) -> bytes:
        return data

    def load_base64(self, media_type: str, data: str) -> bytes:
        return base64.b64decode(data, validate=True)

    def load_file(self, filepath: Path) -> Path:
        return filepath


class _PlacedData(dict[str, list[Any]]):
    """A prompt's images and videos as vLLM takes them, together with their places among its tokens."""

    def __init__(self, prompt: ServedPrompt) -> None:
        super().__init__()
        self.digests: dict[str, list[str]] = {}
        self.placeholders: dict[str, list[PlaceholderRange]] = {}
        for item in prompt.items:
            data = (item.frames, dict(item.metadata)) if item.kind == "video" else Image.fromarray(item.frames[0])
            self.setdefault(item.kind, []).append(data)
            self.digests.setdefault(item.kind, []).append(item.digest)
            start = item.start
            is_media = torch.from_numpy(item.is_media)
            if item.has_times:  # vLLM finds such a video by the marker before its first frame pair.
                start -= 1
                is_media = torch.cat([torch.tensor([False]), is_media])
            placeholder = PlaceholderRange(start, len(is_media), None if is_media.all() else is_media)
            self.placeholders.setdefault(item.kind, []).append(placeholder)


class Renderer(HfRenderer):
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        source = Source(self.model_config.model, self.model_config.revision)
        self._model = ServedModel(source, config.additional_config.get(NAME, {}))
        self._threads = ThreadPoolExecutor(envs.VLLM_MEDIA_LOADING_THREAD_COUNT)

    async def render_messages_async(self, messages: list[Any], params: Any) -> tuple[list[Any], dict[str, Any]]:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self.render_messages, messages, params)

    def render_messages(self, messages: list[Any], params: Any) -> tuple[list[Any], dict[str, Any]]:
        """Returns the conversation without its media, and the prompt."""
        options = params.chat_template_kwargs
        _refuse_other_rendering(params)
        messages = [_as_plain(message) for message in messages]
        tools = [_as_requested(tool) for tool in options.get("tools") or ()]
        try:
            served = self._model.prompt(messages, tools, options.get("enable_thinking"), self._fetcher())
        except RowError as error:
            raise VLLMValidationError(f"Cannot answer the request: {error}.", parameter="messages") from None
        prompt: dict[str, Any] = {"prompt_token_ids": served.ids}
        if served.items:
            prompt["multi_modal_data"] = _PlacedData(served)
        return [_without_media(message) for message in messages], prompt

    def _fetcher(self) -> Any:
        """Returns a function that fetches one request's URLs under the server's own rules on paths, hosts and sizes."""
        connector = MEDIA_CONNECTOR_REGISTRY.load(
            envs.VLLM_MEDIA_CONNECTOR,
            allowed_local_media_path=self.model_config.allowed_local_media_path,
            allowed_media_domains=self.model_config.allowed_media_domains,
            download_budget=MediaRequestDownloadBudget(),
        )
        return lambda url: connector.load_from_url(url, _Undecoded(), fetch_timeout=envs.VLLM_VIDEO_FETCH_TIMEOUT)

    def _process_multimodal(
        self, prompt: list[int], mm_data: Any, mm_uuids: Any, mm_processor_kwargs: Any, *others: Any, **options: Any
    ) -> Any:
        """Lets vLLM make the tensors of the frames, and keeps the tokens that the prompt already has for them."""
        if not isinstance(mm_data, _PlacedData):
            return super()._process_multimodal(prompt, mm_data, mm_uuids, mm_processor_kwargs, *others, **options)
        marks = "".join(f"<|vision_start|><|{kind}_pad|><|vision_end|>" * len(data) for kind, data in mm_data.items())
        marks_alone = self.get_tokenizer().encode(marks, add_special_tokens=False)
        inputs = super()._process_multimodal(
            marks_alone, dict(mm_data), mm_data.digests, _AS_THEY_ARE, *others, **options
        )
        inputs["prompt_token_ids"] = prompt
        inputs["mm_placeholders"] = mm_data.placeholders
        return inputs


def _refuse_other_rendering(params: Any) -> None:
    """An option that is not followed must not be passed over in silence."""
    asked = {name: getattr(params, name) for name in ("chat_template", "media_io_kwargs", "mm_processor_kwargs")}
    unfollowed = [name for name, value in asked.items() if value]
    for name, value in params.chat_template_kwargs.items():
        if name not in _FOLLOWED and value not in (None, _HARMLESS.get(name)):
            unfollowed.append(name)
    if unfollowed:
        raise VLLMValidationError(
            f"This server writes prompts as mmsp trains on them, and cannot follow {' and '.join(unfollowed)}. "
            "A video's part may state fps, max_frames, max_pixels, video_start and video_end.",
            parameter=unfollowed[0],
        )


def _as_plain(value: Any) -> Any:
    """vLLM hands some lists of a message over as iterators."""
    if isinstance(value, Mapping):
        return {name: _as_plain(item) for name, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_as_plain(item) for item in value]
    return value


def _as_requested(tool: dict[str, Any]) -> dict[str, Any]:
    """vLLM fills in a null for a function's description and parameters, which would show in the prompt."""
    function = {name: value for name, value in tool["function"].items() if value is not None}
    return tool | {"function": function}


def _without_media(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    texts = [part if isinstance(part, str) else part.get("text") or "" for part in content]
    return message | {"content": "".join(texts)}
