"""vLLM's Qwen2.5-VL with the time positions of training.

vLLM rounds the seconds between two frame pairs to the model's dtype, which in bf16 moves an hour's last frames by up to
14 seconds. It also multiplies in float64, where `transformers` does so in float32, so a few positions differ by one.
"""

from typing import Any

import torch
from vllm.model_executor.models import qwen2_5_vl as stock
from vllm.multimodal import MULTIMODAL_REGISTRY

from mmsp_processors.media.description import Media
from mmsp_processors.media.rules import FRAMES_PER_PAIR
from mmsp_processors.media.video import Frame
from mmsp_processors.samples.rope import rope_index
from mmsp_processors.samples.stream import MediaSpan

_SECONDS = "second_per_grid_ts"


class _Processor(stock.Qwen2_5_VLMultiModalProcessor):
    def _postprocess_hf_mm_data(self, hf_data: Any, hf_kwargs: Any, processed_data: Any) -> Any:
        processed = super()._postprocess_hf_mm_data(hf_data, hf_kwargs, processed_data)
        if videos := hf_data.get("video_metadata"):
            seconds = [FRAMES_PER_PAIR / metadata.sampled_fps for metadata in videos]
            processed[_SECONDS] = torch.tensor(seconds, dtype=torch.float32)
        return processed


@MULTIMODAL_REGISTRY.register_processor(
    _Processor, info=stock.Qwen2_5_VLProcessingInfo, dummy_inputs=stock.Qwen2_5_VLDummyInputsBuilder
)
class Qwen25VL(stock.Qwen2_5_VLForConditionalGeneration):
    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[torch.Tensor, int]:
        """Returns [3, tokens], and how far the position of the next token lies from its index."""
        in_order = sorted(mm_features, key=lambda feature: feature.mm_position.offset)
        spans = [self._span(feature) for feature in in_order]
        positions = rope_index(len(input_tokens), spans, self.config.vision_config.tokens_per_second)
        return torch.from_numpy(positions), int(positions.max()) + 1 - len(input_tokens)

    def _span(self, feature: Any) -> MediaSpan:
        kind = feature.modality
        merge = self.config.vision_config.spatial_merge_size
        pairs, height, width = feature.data[f"{kind}_grid_thw"].data.tolist()
        frames = (Frame(0, 0.0),) * (FRAMES_PER_PAIR * pairs)  # Only their number counts.
        seconds = feature.data[_SECONDS].data.item() if kind == "video" else 0.0
        media = Media(kind, (), height // merge, width // merge, frames, seconds)
        start = feature.mm_position.offset
        return MediaSpan(start, start + media.tokens, media)
