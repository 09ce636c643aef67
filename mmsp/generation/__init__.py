"""From prompts to answers on all ranks, and from answers to scores."""
