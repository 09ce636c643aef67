"""Typed settings under LLaMA-Factory's names. Imports nothing heavy."""

from mmsp.config.parsing import load_config, parse_arguments
from mmsp.config.settings import Config

__all__ = ["Config", "load_config", "parse_arguments"]
