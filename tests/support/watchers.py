"""Each runs on a rank before it trains, and returns a list that fills as the real code is called."""


def _calls(owner, name, describe):
    seen, original = [], getattr(owner, name)

    def watched(*arguments, **keywords):
        seen.append(describe(*arguments, **keywords))
        return original(*arguments, **keywords)

    setattr(owner, name, watched)
    return seen


def decoded_frame_pairs():
    from mmsp_processors.media import pixels

    return _calls(pixels, "decode_frame_pairs", lambda media, frame_pairs, *_: (media.sources[0], list(frame_pairs)))


def shards():
    from mmsp.sharded_model.scorer import Scorer

    return _calls(
        Scorer,
        "forward",
        lambda _, work: {
            "tokens": work.shard.tokens,
            "scored": len(work.shard.targets),
            "media": len(work.shard.media_rows),
        },
    )


def logits():
    from mmsp.generation.sampling import Sampling

    def in_live_slots(_, logits, prompts, *rest):
        return logits.cpu().numpy()[[prompt is not None for prompt in prompts]]

    return _calls(Sampling, "choose", in_live_slots)


def logits_in_small_tiles():
    from mmsp_models import sizes

    sizes._TILE_VALUES["cpu"] = 96 * 50
    return logits()


def cached_bytes():
    from mmsp.generation.generator import Generator

    return _calls(Generator, "tokens", lambda _, cache, *rest: cache.nbytes)


def _around_passes(watching):
    """`watching` is a context manager that gives what it sees during one pass over new tokens."""
    from mmsp.sharded_model.scorer import Scorer

    seen, original = [], Scorer._next_logits

    def watched(*arguments):
        with watching() as observed:
            seen.append(observed)
            return original(*arguments)

    Scorer._next_logits = watched
    return seen


def passes():
    from contextlib import nullcontext

    return _around_passes(nullcontext)


def operators_of_passes():
    """The name and the shapes of each operator on the device. Pieces are short, so that a prompt has several."""
    from contextlib import contextmanager

    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from mmsp.attention.cached import pieces

    pieces._SHORTEST_PIECE, pieces._KEYS_PER_QUERY = 16, 1

    @contextmanager
    def recording():
        operators = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
                shapes = [tuple(a.shape) for a in arguments if isinstance(a, torch.Tensor) and not a.is_cpu]
                if shapes and function is not torch.ops.aten._to_copy.default:
                    operators.append((str(function), shapes))
                return function(*arguments, **keywords or {})

        with Recorder():
            yield operators

    return _around_passes(recording)


def gathers_in_passes():
    """For each pass over new tokens, FSDP's calls to gather weights."""
    from contextlib import contextmanager

    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    calls = _calls(FSDPParamGroup, "unshard", lambda *_, **__: 1)

    @contextmanager
    def counting():
        during, before = [], len(calls)
        yield during
        during += calls[before:]

    return _around_passes(counting)


def kernel_calls():
    from mmsp.attention.kernels.cpu import CpuKernel

    return _calls(CpuKernel, "forward", lambda _, q, *rest: len(q))


def whole_weights():
    """At each read from the checkpoint, the number of values held in parameters that are not sharded yet."""
    import gc

    from torch import nn

    from mmsp_models.weights.source import Source

    gc.freeze()  # Leaves few objects to look through.

    def held(*_):
        return sum(
            o.numel()
            for o in gc.get_objects()
            if type(o) is nn.Parameter and not o.is_meta and o.untyped_storage().size()
        )

    return _calls(Source, "read", held)


def mlp_rows_in_small_tiles():
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2MLP

    from mmsp_models import sizes

    sizes._TILE_VALUES["cpu"] = 96 * 50
    return _calls(Qwen2MLP, "forward", lambda _, hidden: hidden.size(1))


def query_rows_in_small_tiles():
    from mmsp_models.layers.attention import AttentionLayer

    mlp_rows_in_small_tiles()
    return _calls(AttentionLayer, "_queries", lambda layer, hidden: (layer._number, len(hidden)))


def layer_norm_rows_in_small_tiles():
    from mmsp_models.layers.attention import AttentionLayer

    mlp_rows_in_small_tiles()
    return _calls(AttentionLayer, "before", lambda _, hidden, *rope: hidden.size(1))


def small_tiles_never_recomputed():
    from mmsp.planning.recomputation import RecomputationPolicy
    from mmsp_models.sizes import Recomputation, SaveLevel

    RecomputationPolicy.choose = lambda *_: Recomputation(0, 0, SaveLevel.ALL)
    return mlp_rows_in_small_tiles()


def work():
    """Decoded frame pairs, patches through the tower, rows through the head, and live models at each head call."""
    import gc

    from mmsp.sharded_model import scorer
    from mmsp_models.families.vision_language import VisionLanguageFamily

    gc.freeze()

    def loaded_models(*_):
        return sum(issubclass(type(o), scorer.Scorer) for o in gc.get_objects())

    return {
        "decoded": decoded_frame_pairs(),
        "patches": _calls(
            VisionLanguageFamily, "encode", lambda _, anchor, chunks, *rest: sum(len(c.pixels()) for c in chunks)
        ),
        "logits": _calls(scorer, "log_probabilities", lambda hidden, *_: len(hidden)),
        "models": _calls(scorer, "log_probabilities", loaded_models),
    }


def attended_pairs():
    """The query-key pairs of each set of blocks in a forward pass. A causal block counts whole."""
    from mmsp.attention.online_softmax import BlockSet

    def pairs(blocks, *_):
        repeats = [repeat for *_, shapes in blocks._calls for repeat in shapes.repeats]
        return sum(count * queries * keys for count, queries, keys in repeats)

    return _calls(BlockSet, "forward", pairs)


def said():
    from mmsp import console

    return _calls(console, "printable", str)


def small_chunks_and_offloads():
    from mmsp.attention import offloading
    from mmsp_models import sizes

    offloading._PIECE_BYTES = 2**12
    sizes._TILE_VALUES = dict.fromkeys(["cpu", "gpu"], 1176 * 50)
    return _calls(offloading.HostStash, "get", lambda _, ticket, keep=False: isinstance(ticket, int) and not keep)


def allow_fp16():
    """DeepSpeed refuses it on CPUs without fp16 instructions, where torch still computes it, slowly."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
