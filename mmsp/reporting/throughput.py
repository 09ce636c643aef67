"""Measures how well a step uses its GPUs: tokens and FLOPs a second, and the time lost waiting for data."""

from dataclasses import dataclass

from mmsp.console import counted, say
from mmsp.planning.inputs import Sizes
from mmsp.planning.types import Workload

_TOLERATED_WAIT = 0.1  # The share of the steps' time that may go to waiting for data without a warning.
_FLOPS_PER_WEIGHT = 2  # In one pass, each weight is multiplied and added once.
_FLOPS_PER_PAIR = 4  # In a forward pass, each query-key pair meets each channel in two such products.
_TRAINING_PASSES = 3  # The forward pass, and the gradients of the inputs and of the weights.
_PATCHES_PER_TOKEN = 4


def model_flops(sizes: Sizes, work: Workload, encoded: int) -> float:
    """Returns the FLOPs of a forward and a backward pass, without recomputation or anything that mmsp shares or skips.

    `encoded` counts the media tokens that went through the tower. The features of the others were cached.
    """
    tower_passes = _TRAINING_PASSES if sizes.tower_blocks_train else 1
    tower = _tower_forward_flops(sizes, work) * encoded / max(1, work.media) * tower_passes
    return _decoder_flops(sizes, work) + tower


def _decoder_flops(sizes: Sizes, work: Workload) -> float:
    # Apart from its k and v, the last layer runs only at scored tokens.
    scored_only_weights = sizes.used_layer_weights - sizes.projection_weights + sizes.hidden * sizes.width
    weight_uses = work.tokens * (sizes.layers * sizes.used_layer_weights - scored_only_weights)
    weight_uses += work.scored * (scored_only_weights + sizes.hidden * sizes.vocabulary)
    passes = _TRAINING_PASSES if sizes.decoder_trains else _TRAINING_PASSES - 1
    matmuls = _FLOPS_PER_WEIGHT * passes * weight_uses

    # The last layer's attention is left out.
    dense_layers = max(0, sizes.dense_layers - 1)
    sparse_layers = sizes.sparse_layers if sizes.dense_layers else sizes.sparse_layers - 1
    pairs = dense_layers * work.pairs + sparse_layers * float(sizes.sparse_pairs(work.tokens, work.pairs))
    attention = _TRAINING_PASSES * _FLOPS_PER_PAIR * sizes.width * pairs
    indexer = sparse_layers * 2 * sizes.index.heads * sizes.index.head_size * work.pairs / sizes.index.block
    linear_attention = _TRAINING_PASSES * sizes.delta_flops * work.tokens
    return matmuls + attention + indexer + linear_attention


def _tower_forward_flops(sizes: Sizes, work: Workload) -> float:
    # The tower's blocks see each of a token's patches, and its projector sees the token once.
    block_weights = sizes.tower_weights - sizes.projector_weights
    matmuls = _FLOPS_PER_WEIGHT * work.media * (_PATCHES_PER_TOKEN * block_weights + sizes.projector_weights)
    patch_pairs = _PATCHES_PER_TOKEN**2 * work.media_pairs
    attention = _FLOPS_PER_PAIR * sizes.tower_width * sizes.tower_full_blocks * patch_pairs
    return matmuls + attention


@dataclass
class Throughput:
    """Turns the steps' times into rates for the log, and warns once if they wait for data."""

    sizes: Sizes
    ranks: int
    peak_flops: float | None  # The peak of one device, where it is known.
    advice: str | None  # What to change if data is late. It is None once that has been said.
    _steps: int = 0
    _seconds: float = 0
    _waited: float = 0

    def of_step(self, work: Workload, encoded: int, seconds: float, waited: float) -> dict[str, float]:
        """Returns the step's fields of the log."""
        self._steps += 1
        if self._steps > 1:  # Nothing can be decoded ahead of the first step.
            self._note_wait(seconds, waited)
        flops_per_second = model_flops(self.sizes, work, encoded) / self.ranks / seconds
        fields = {
            "step_seconds": seconds,
            "data_wait_seconds": waited,
            "tokens": work.tokens,
            "tokens_per_second_per_gpu": work.tokens / self.ranks / seconds,
            "tflops_per_gpu": flops_per_second / 1e12,
        }
        if self.peak_flops:
            fields["mfu"] = flops_per_second / self.peak_flops
        return fields

    def _note_wait(self, seconds: float, waited: float) -> None:
        self._seconds += seconds
        self._waited += waited
        if self.advice and self._waited > _TOLERATED_WAIT * self._seconds:
            share = self._waited / self._seconds
            say(f"Warning: {share:.0%} of the steps' time went to waiting for data. {self.advice}")
            self.advice = None


def feeding_advice(threads: int, cores: int) -> str:
    """Says what to change if data is late. `threads` decode on each rank, whose share of the node is `cores`."""
    if threads < cores:
        return f"dataloader_num_workers is {threads}, and each rank has {cores} cores. Remove that key."
    return (
        f"Each rank has {counted(cores, 'CPU core')} for decoding. Give the job more cores (Slurm's --cpus-per-task, "
        "a container's limit), keep the media on a faster disk, or re-encode the videos near the size and frame rate "
        "that training uses."
    )
