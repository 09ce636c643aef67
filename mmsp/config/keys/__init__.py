"""Every key, with its default and a line of help. Users write them flat, and the code passes them in groups."""

from mmsp.config.keys.data import BatchKeys, DataKeys, MediaKeys
from mmsp.config.keys.model import MethodKeys, ModelKeys, PreferenceKeys
from mmsp.config.keys.output import BestKeys, CommandKeys, GenerationKeys, LogKeys, OutputKeys, ScoreKeys
from mmsp.config.keys.training import ComputeKeys, EngineKeys, OptimizerKeys, ParallelKeys

__all__ = [
    "BatchKeys",
    "BestKeys",
    "CommandKeys",
    "ComputeKeys",
    "DataKeys",
    "EngineKeys",
    "GenerationKeys",
    "LogKeys",
    "MediaKeys",
    "MethodKeys",
    "ModelKeys",
    "OptimizerKeys",
    "OutputKeys",
    "ParallelKeys",
    "PreferenceKeys",
    "ScoreKeys",
]
