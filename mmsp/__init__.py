"""Exact sequence-parallel fine-tuning of Qwen-VL and Qwen.

Public: the commands, their keys and their output files. Of the modules, only `mmsp.api` is public.
"""
