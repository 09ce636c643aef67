"""How well a step uses its GPUs: tokens and FLOPs a second, and the time lost waiting for data."""

from dataclasses import dataclass

from mmsp.console import counted, say
from mmsp.planning.inputs import Sizes
from mmsp.planning.types import Workload

_TOLERATED_WAIT = 0.1  # Of the steps' time.


def model_flops(sizes: Sizes, work: Workload, encoded: int) -> float:
    """What a forward and a backward pass need, with no recomputation, and nothing that mmsp shares or skips.

    `encoded` of the media tokens went through the tower; the features of the others were cached.
    """
    passes = 2 + sizes.decoder_trains  # Forward, the input's gradient, and the weight's if it trains.
    # But for its k and v, the last layer runs only at scored tokens. Its attention is left out.
    after = sizes.used_layer_weights - sizes.projection_weights + sizes.hidden * sizes.width
    weights = work.tokens * (sizes.layers * sizes.used_layer_weights - after)
    weights += work.scored * (after + sizes.hidden * sizes.vocabulary)
    near = sizes.sparse_layers - (not sizes.dense_layers)
    pairs = max(0, sizes.dense_layers - 1) * work.pairs + near * float(sizes.sparse_pairs(work.tokens, work.pairs))
    decoder: float = 2 * passes * weights + 12 * sizes.width * pairs
    decoder += near * 2 * sizes.index.heads * sizes.index.head_size * work.pairs / sizes.index.block
    decoder += 3 * sizes.delta_flops * work.tokens
    # A token is four patches in the tower's blocks, and one in its projector.
    projector = sizes.projector_weights
    tower = 2 * work.media * (4 * (sizes.tower_weights - projector) + projector)
    tower += 4 * 16 * sizes.tower_width * sizes.tower_full_blocks * work.media_pairs
    return decoder + tower * encoded / max(1, work.media) * (3 if sizes.tower_blocks_train else 1)


@dataclass
class Throughput:
    sizes: Sizes
    ranks: int
    peak_flops: float | None  # Of one device, where it is known.
    advice: str | None  # What to change if data is late. None once that has been said.
    _steps: int = 0
    _seconds: float = 0
    _waited: float = 0

    def of_step(self, work: Workload, encoded: int, seconds: float, waited: float) -> dict[str, float]:
        """The step's fields of the log."""
        self._steps += 1
        if self._steps > 1:  # Nothing can be decoded ahead of the first.
            self._seconds, self._waited = self._seconds + seconds, self._waited + waited
            if self.advice and self._waited > _TOLERATED_WAIT * self._seconds:
                share = self._waited / self._seconds
                say(f"Warning: {share:.0%} of the steps' time went to waiting for data. {self.advice}")
                self.advice = None
        flops = model_flops(self.sizes, work, encoded) / self.ranks
        return {
            "step_seconds": seconds,
            "data_wait_seconds": waited,
            "tokens": work.tokens,
            "tokens_per_second_per_gpu": work.tokens / self.ranks / seconds,
            "tflops_per_gpu": flops / seconds / 1e12,
        } | ({"mfu": flops / seconds / self.peak_flops} if self.peak_flops else {})


def feeding_advice(threads: int, cores: int) -> str:
    """`threads` decode on each rank, whose share of the node is `cores`."""
    if threads < cores:
        return f"dataloader_num_workers is {threads}, and each rank has {cores} cores. Remove that key."
    return (
        f"Each rank has {counted(cores, 'CPU core')} for decoding. Give the job more cores (Slurm's --cpus-per-task, "
        "a container's limit), keep the media on a faster disk, or re-encode the videos near the size and frame rate "
        "that training uses."
    )
