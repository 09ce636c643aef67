"""A mixture of experts' step with its balancing loss, from the model's own outputs."""

import sys

import torch

from stock import reference


def router_logits(model, inputs):
    given = {key: value for key, value in inputs.items() if key != "labels"}
    return model(**given, use_cache=False, output_router_logits=True).router_logits


def balancing_loss(model, sides):
    """Of one row, whose answers are one batch."""
    text, logits = model.config.get_text_config(), sum((router_logits(model, side) for side in sides), ())
    loss = sys.modules[type(model).__module__].load_balancing_loss_func
    return loss(logits, text.num_experts, text.num_experts_per_tok)


def busiest_load(model, batch, layers=slice(None)):
    text = model.config.get_text_config()
    by_layer = zip(*(router_logits(model, inputs)[layers] for inputs in batch), strict=True)
    chosen = [torch.cat(logits).topk(text.num_experts_per_tok).indices.flatten() for logits in by_layer]
    return max(picks.bincount().max().item() / len(picks) * text.num_experts for picks in chosen)


def make_adapter(folder, adapter, parameters, modules=("q_proj",)):
    """Made by peft itself, with both matrices random so that both have gradients."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(5)
    targets = {"target_modules": list(modules), "target_parameters": list(parameters)}
    patterns = {"rank_pattern": {"experts.down_proj": 8}, "alpha_pattern": {"gate.weight": 1}}
    config = LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **targets, **patterns)
    get_peft_model(reference.load(folder), config).save_pretrained(adapter)
    return adapter
