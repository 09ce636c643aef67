"""Names the parts of a model as users do."""

# The first of these that a parameter's name holds gives its part.
_PARTS = {
    "v_head": "value head",
    "merger": "projector",
    "visual": "vision tower",
    "embed_tokens": "embedding",
    "lm_head": "head",
    "norm": "norms",
    "hyper_connection": "residual gates",
    ".ple.": "n-gram layers",
    "linear_attn": "linear attention",
    "self_attn": "attention",
    ".shared_expert": "shared experts",
    ".experts.": "experts",
    ".gate.": "routers",
    "": "MLP",
}


def part_of(name: str) -> str:
    """Returns the part of the model that a parameter of this name belongs to."""
    return next(part for mark, part in _PARTS.items() if mark in name)
