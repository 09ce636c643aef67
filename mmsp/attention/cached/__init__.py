"""Implements the mixers during generation. A prompt's keys and values stay on the ranks that computed them."""
