"""The kernels by which vLLM's runner lays out a batch. `slots` says which stored request each one in the batch is."""

import torch


def _requests(slots, starts):
    """Yields each request's place in the batch, its slot, and the slice of the batch's tokens that it has."""
    for place, slot in enumerate(slots.tolist()):
        yield place, slot, slice(int(starts[place]), int(starts[place + 1]))


def _count(tokens):
    return tokens.stop - tokens.start


def gather_block_table_cpu(stored, of_batch, slots, block_counts, _padded):
    for place, slot in enumerate(slots.tolist()):
        used = block_counts[slot]
        of_batch[place, :used] = stored[slot, :used]


def compute_slot_mapping_cpu(blocks, cache_places, slots, starts, positions, block_size, is_enabled, padding):
    cache_places.fill_(padding)
    if not is_enabled:
        return
    for _, slot, tokens in _requests(slots, starts):
        block_numbers = blocks[slot, positions[tokens] // block_size].long()
        cache_places[tokens] = block_numbers * block_size + positions[tokens] % block_size


def prepare_prefill_inputs_cpu(ids, _following, slots, starts, stored_ids, prompt_lengths, computed):
    for _, slot, tokens in _requests(slots, starts):
        done = int(computed[slot])
        if done < prompt_lengths[slot]:
            ids[tokens] = stored_ids[slot, done : done + _count(tokens)]


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for place, slot, tokens in _requests(slots, starts):
        positions[tokens] = computed[slot] + torch.arange(_count(tokens))
        lengths[place] = computed[slot] + _count(tokens)


def prepare_mrope_positions_cpu(positions, of_prompts, offsets, slots, starts, prompt_lengths, computed):
    axes = len(positions)
    for _, slot, tokens in _requests(slots, starts):
        done = int(computed[slot])
        if done < prompt_lengths[slot]:
            positions[:, tokens] = of_prompts[axes * slot : axes * (slot + 1), done : done + _count(tokens)]
        else:
            positions[:, tokens] = done + offsets[slot] + torch.arange(_count(tokens))


def combine_sampled_and_draft_tokens_cpu(ids, slots, last_sampled, starts, lengths, prompt_lengths, *_drafts):
    """Returns the tokens whose logits are needed, which is each request's last."""
    for place, slot, tokens in _requests(slots, starts):
        if lengths[place] > prompt_lengths[slot]:
            ids[tokens.stop - 1] = last_sampled[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(slots, computed, last_sampled, counts, sampled, has_sampled, rejected, starts, stored_ids, lengths):
    for place, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if has_sampled[place]:
            token = int(sampled[place, 0])
            last_sampled[slot] = token
            stored_ids[slot, lengths[slot]] = token
            lengths[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        if starts is not None:
            computed[slot] += starts[place + 1] - starts[place] - rejected[place]


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


KERNELS = (
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gumbel_sample_cpu,
)
