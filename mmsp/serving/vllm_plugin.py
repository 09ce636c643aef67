"""The entry point that vLLM calls in each process. It changes nothing for a server that does not ask for it."""

NAME = "mmsp"  # The value of `--tokenizer-mode`, and the key in `--additional-config`.


def register() -> None:
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    TokenizerRegistry.register(NAME, "vllm.tokenizers.hf", "CachedHfTokenizer")
    RENDERER_REGISTRY.register(NAME, "mmsp.serving.vllm_renderer", "Renderer")
