"""Exact sequence-parallel fine-tuning of Qwen-VL and Qwen.

Public: the commands, their keys and their output files. Every module is internal.
"""
