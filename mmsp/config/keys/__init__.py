"""Every key, with its default and a line of help. Users write them flat, and the code passes them in groups."""

from mmsp.config.keys.data import BatchKeys, DataKeys, MediaKeys
from mmsp.config.keys.distillation import GkdKeys, TeacherKeys
from mmsp.config.keys.grpo import GrpoKeys
from mmsp.config.keys.limits import LimitKeys
from mmsp.config.keys.model import MethodKeys, ModelKeys, PreferenceKeys
from mmsp.config.keys.online import OnlineKeys, RewardKeys
from mmsp.config.keys.output import BestKeys, BestOfNKeys, CommandKeys, GenerationKeys, LogKeys, OutputKeys, ScoreKeys
from mmsp.config.keys.training import ComputeKeys, EngineKeys, OptimizerKeys, ParallelKeys

__all__ = [
    "BatchKeys",
    "BestKeys",
    "BestOfNKeys",
    "CommandKeys",
    "ComputeKeys",
    "DataKeys",
    "EngineKeys",
    "GenerationKeys",
    "GkdKeys",
    "GrpoKeys",
    "LimitKeys",
    "LogKeys",
    "MediaKeys",
    "MethodKeys",
    "ModelKeys",
    "OnlineKeys",
    "OptimizerKeys",
    "OutputKeys",
    "ParallelKeys",
    "PreferenceKeys",
    "RewardKeys",
    "ScoreKeys",
    "TeacherKeys",
]
