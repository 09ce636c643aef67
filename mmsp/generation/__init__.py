"""Generates answers to prompts on all ranks, and scores the answers."""
