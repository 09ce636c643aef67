"""Typed settings under LLaMA-Factory's names. Imports nothing heavy."""

from mmsp.config.keys import Config
from mmsp.config.parsing import load_config, parse_arguments

__all__ = ["Config", "load_config", "parse_arguments"]
