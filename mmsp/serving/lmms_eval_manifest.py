"""Tells lmms-eval of `--model mmsp`. Every run of lmms-eval loads this module, so it imports nothing of mmsp."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("mmsp", chat_class_path="mmsp.serving.lmms_eval_model.Mmsp")
