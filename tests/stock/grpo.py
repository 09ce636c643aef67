"""GRPO with unmodified `transformers`, which runs on each whole rollout. The formulas are those of TRL."""

import torch

from stock.answers import prompt_inputs

DEFAULTS = {
    "loss_type": "dapo",
    "beta": 0,
    "epsilon": 0.2,
    "importance_sampling_level": "token",
    "scale_rewards": "group",
    "temperature": 1,
}


def logits_of(model, prompt, completion):
    completion = torch.tensor([completion])
    ids = torch.cat([prompt["input_ids"], completion], dim=1)
    # The model would take a sampled media token for a place of features, so only its embedding gets to see that id.
    media_ids = torch.tensor([getattr(model.config, f"{kind}_token_id", -1) for kind in ("image", "video")])
    shown = torch.cat([prompt["input_ids"], completion.masked_fill(torch.isin(completion, media_ids), 0)], dim=1)
    inputs = prompt | {"input_ids": shown, "attention_mask": torch.ones_like(ids)}
    if "mm_token_type_ids" in prompt:
        inputs["mm_token_type_ids"] = torch.cat([prompt["mm_token_type_ids"], torch.zeros_like(completion)], dim=1)
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids,)):
        return model(**inputs, use_cache=False).logits[0, -completion.size(1) - 1 : -1]


def log_probabilities(model, prompt, completion, temperature=1):
    logits = logits_of(model, prompt, completion) / temperature
    return logits.log_softmax(1).gather(1, torch.tensor(completion)[:, None]).squeeze(1)


def advantages(rewards, scale):
    """`rewards` are [rows, completions]."""
    deviation = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}[scale]
    return (rewards - rewards.mean(1, keepdim=True)) / deviation


def loss(scores, old_scores, reference_scores, all_advantages, counted, keys):
    """Each of the first five has one entry for each completion."""
    keys = DEFAULTS | keys
    kind = keys["loss_type"]
    high = keys.get("epsilon_high", 5.0 if kind == "cispo" else keys["epsilon"])
    sums = []
    for p, old, frozen, advantage, counts in zip(
        scores, old_scores, reference_scores, all_advantages, counted, strict=True
    ):
        ratio = (p - old).mean().exp() if keys["importance_sampling_level"] == "sequence" else (p - old).exp()
        if kind == "cispo":
            terms = -ratio.clamp(max=high).detach() * advantage * p
        elif kind == "sapo":
            tau = keys.get("sapo_temperature_pos", 1.0) if advantage > 0 else keys.get("sapo_temperature_neg", 1.05)
            terms = -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantage
        else:
            terms = -torch.min(ratio * advantage, ratio.clamp(1 - keys["epsilon"], 1 + high) * advantage)
        terms = terms + keys["beta"] * ((frozen - p).exp() - (frozen - p) - 1) * (p - old).exp()
        sums.append(terms.sum() * counts)
    if kind in ("grpo", "sapo"):
        return sum(total / len(p) for total, p in zip(sums, scores, strict=True)) / len(scores)
    if kind == "dr_grpo":
        return sum(sums) / (len(scores) * keys["max_completion_length"])
    return sum(sums) / sum(len(p) * counts for p, counts in zip(scores, counted, strict=True))


def take_steps(model, frozen, folder, rows, media, lines, keys, stops=(), teacher_scores=None):
    """Takes `num_iterations` SGD steps on the completions in `lines`, and returns their losses and norms."""
    temperature = keys.get("temperature", 1)
    prompts = {row: prompt_inputs(folder, rows[row], media) for row in {line["row"] for line in lines}}

    def scores_of(scorer):
        return [log_probabilities(scorer, prompts[line["row"]], line["completion_ids"], temperature) for line in lines]

    rewards = torch.tensor([line["reward"] for line in lines]).view(-1, keys["num_generations"])
    all_advantages = advantages(rewards, keys.get("scale_rewards", "group")).flatten()
    counted = [not keys.get("mask_truncated_completions") or line["completion_ids"][-1] in stops for line in lines]
    with torch.no_grad():
        old_scores = scores_of(model)
        reference_scores = scores_of(frozen) if keys.get("beta") else old_scores
    if teacher_scores:
        gaps = [of_teacher - old for of_teacher, old in zip(teacher_scores, old_scores, strict=True)]
        all_advantages = [each + keys["teacher_kl_coef"] * gap for each, gap in zip(all_advantages, gaps, strict=True)]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=keys["learning_rate"])
    steps = []
    for _ in range(keys.get("num_iterations", 1)):
        optimizer.zero_grad()
        value = loss(scores_of(model), old_scores, reference_scores, all_advantages, counted, keys)
        value.backward()
        norm = torch.stack([parameter.grad.norm() for parameter in trained if parameter.grad is not None]).norm()
        steps.append((value.item(), norm.item()))
        optimizer.step()
    return steps
