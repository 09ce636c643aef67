"""The keys for checkpoints, logs, scores and generation, and those of the other commands."""

from importlib.util import find_spec
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field

from mmsp.config.keys.fields import FalseIsNo, Keys, Names, announced, free, one_or_several, secret, split_commas
from mmsp.config.keys.metrics import BUILT_IN_SCORES, GivenFunction, MetricList

Strategy = Annotated[Literal["no", "steps", "epoch"], FalseIsNo]
Tracker = Literal["none", "all", "tensorboard", "wandb", "swanlab", "mlflow"]
StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
_TRACKERS = [name for name in get_args(Tracker) if name not in ("none", "all")]


class OutputKeys(Keys):
    title: ClassVar[str] = "Output and checkpoints"

    output_dir: str = free("", "The folder for the log, the checkpoints and the trained model.")
    overwrite_output_dir: bool = free(False, "Replace an earlier run in `output_dir`, at the first save.")
    save_strategy: Annotated[Literal["no", "steps", "epoch", "best"], FalseIsNo] = free(
        "steps",
        "When to write `checkpoint-N`. Unless this is `no`, a run also saves at its end, at a new best, and as "
        "`save_minutes` says.",
    )
    save_steps: float = free(500, "Steps between checkpoints. A value below 1 is a fraction of all steps.", gt=0)
    save_minutes: float = free(
        30, "Also save after this many minutes without a checkpoint. Only the newest of these is kept.", gt=0
    )
    save_total_limit: int | None = free(None, "Keep only this many checkpoints: the newest, and the best.", ge=0)
    save_only_model: bool = free(
        False, "Save checkpoints as plain models or adapters, without the optimiser. They cannot be resumed."
    )
    save_safetensors: bool = free(
        True, "If false, a model is saved or exported as `pytorch_model.bin`, and an adapter gets a `.bin` copy."
    )
    resume_from_checkpoint: Annotated[bool | str, Field(union_mode="left_to_right")] | None = free(
        None, "A checkpoint's folder. By default the newest is used, if any. With true one must exist; false uses none."
    )


class LogKeys(Keys):
    title: ClassVar[str] = "Logging and evaluation"

    logging_steps: float = free(1, "Steps between log lines. A value below 1 is a fraction of all steps.", gt=0)
    logging_strategy: Strategy = free("steps", "When to write a log line. The last step always gets one.")
    logging_first_step: bool = free(False, "Write a log line after the first step too.")
    include_num_input_tokens_seen: bool | Literal["all", "non_padding"] = free(
        False, "Log `total_tokens` as `num_input_tokens_seen` too. Nothing is padded, so the choices are alike."
    )
    eval_strategy: Strategy | None = free(None, "When to evaluate in the run. Default: `steps` if `eval_steps` is set.")
    eval_steps: float | None = free(None, "Steps between evaluations, or a fraction. Default: `logging_steps`.", gt=0)
    report_to: Annotated[tuple[Tracker, ...], BeforeValidator(split_commas)] = free(
        (), "The trackers that also get the log. `all` is those that are installed."
    )
    run_name: str | None = free(None, "The run's name in wandb, SwanLab and MLflow.")
    use_swanlab: bool = free(False, "Add `swanlab` to `report_to`.")
    swanlab_project: str | None = free(None, "The project in SwanLab.")
    swanlab_workspace: str | None = free(None, "The workspace in SwanLab.")
    swanlab_run_name: str | None = free(None, "The run's name in SwanLab. Default: `run_name`.")
    swanlab_mode: Literal["cloud", "online", "local", "offline", "disabled"] | None = free(
        None, "Where SwanLab keeps the log."
    )
    swanlab_logdir: str | None = free(None, "SwanLab's folder. Default: `output_dir/swanlog`.")
    swanlab_api_key: str | None = secret("The key for SwanLab.")
    logging_dir: str | None = free(None, "TensorBoard's folder. Default: `output_dir/runs`.")
    peak_tflops: float | None = free(
        None, "One GPU's peak TFLOP/s, for the log's `mfu`. Default: its data sheet's, where mmsp knows it.", gt=0
    )
    plot_loss: bool = free(True, "Draw `training_loss.png`.")

    @property
    def trackers(self) -> list[str]:
        asked = set(self.report_to)
        if self.use_swanlab:
            asked.add("swanlab")
        if "all" in asked:
            asked |= {name for name in _TRACKERS if find_spec(name)}
        return [name for name in _TRACKERS if name in asked]

    @property
    def eval_schedule(self) -> str:
        return self.eval_strategy or ("steps" if self.eval_steps else "no")


class ScoreKeys(Keys):
    title: ClassVar[str] = "Scores"

    eval_on_start: bool = free(False, "Evaluate before the first step too.")
    eval_on_each_dataset: bool = free(False, "Also report each evaluation dataset apart, as in `eval_NAME_loss`.")
    compute_accuracy: bool = free(False, "Report the share of supervised tokens that the model finds likeliest.")
    predict_with_generate: bool | None = free(
        None, "Generate answers in each evaluation, and score them. Default: true only if `eval_metrics` is set."
    )
    eval_metrics: MetricList = free(
        (),
        "The scores of answers, and your own as `FILE.py:function` or `module:function`. "
        "Default: those of the dataset's preset, or else those that suit its labels.",
    )
    score_by: Names = free(
        (), "Columns of the rows, such as `duration`. Answers are also scored for each of their values."
    )

    @property
    def own_metrics(self) -> list[str | GivenFunction]:
        return [metric for metric in self.eval_metrics if metric not in BUILT_IN_SCORES]

    @property
    def evaluates_answers(self) -> bool:
        return bool(self.eval_metrics) if self.predict_with_generate is None else self.predict_with_generate


class BestKeys(Keys):
    title: ClassVar[str] = "The best checkpoint"

    load_best_model_at_end: bool = announced(
        False, "Leave the best checkpoint's model in `output_dir`, and not the last."
    )
    metric_for_best_model: str | None = announced(
        None, "The score to choose by, with or without `eval_`. Default: `loss`, or `reward` in stage grpo."
    )
    greater_is_better: bool | None = announced(None, "Default: true, unless the score's name ends in `loss`.")
    early_stopping_steps: int | None = announced(
        None, "Stop after this many evaluations in a row without a new best.", ge=1
    )

    @property
    def chooses(self) -> bool:
        return bool(self.load_best_model_at_end or self.metric_for_best_model or self.early_stopping_steps)


class GenerationKeys(Keys):
    title: ClassVar[str] = "Generation"

    max_new_tokens: int = free(1024, "The most tokens in an answer.", ge=1)
    stop_strings: StopStrings = free(
        (), "An answer ends at this text, or at any in this list, and is written without it. Commas do not divide it."
    )
    do_sample: bool | None = free(
        None,
        "If false, each token is the likeliest one. "
        "Default: true only if `temperature`, `top_p` or `top_k` is set, or `num_return_sequences` is above 1.",
    )
    num_return_sequences: int = free(
        1, "The answers to sample for each row. They share the work on its prompt and its video.", ge=1
    )
    temperature: float = free(0.95, "Sampling divides the logits by this. 0 is the same as `do_sample: false`.", ge=0)
    top_p: float = free(0.7, "Sample from the fewest likeliest tokens that have this much probability.", gt=0, le=1)
    top_k: int = free(50, "Sample from at most this many tokens. 0 sets no limit.", ge=0)
    repetition_penalty: float = free(1.0, "Above 1, tokens of the prompt and the answer become less likely.", gt=0)
    skip_special_tokens: bool = free(True, "Leave tokens such as `<\\|im_end\\|>` out of the text that is written.")
    logprobs: bool = free(False, "Also write the log-probability of each token of an answer.")
    generation_batch_size: int | None = free(
        None, "The answers that are generated at a time. Default: 32 for each sequence-parallel group.", ge=1
    )

    @property
    def samples(self) -> bool:
        has_sampling_keys = not self.model_fields_set.isdisjoint(("temperature", "top_p", "top_k"))
        is_implied = has_sampling_keys or self.num_return_sequences > 1
        is_wanted = is_implied if self.do_sample is None else self.do_sample
        return is_wanted and self.temperature > 0

    @property
    def about_equal_samples(self) -> str | None:
        """The message that refuses these keys if they ask for several greedy answers to a row."""
        if self.samples or self.num_return_sequences == 1:
            return None
        key, value = ("temperature", "0") if self.temperature == 0 else ("do_sample", "false")
        return (
            f"num_return_sequences is {self.num_return_sequences}, and with {key} {value} all of a row's answers would "
            f"be the same. Remove {key}, or set num_return_sequences to 1."
        )


class BestOfNKeys(Keys):
    title: ClassVar[str] = "Rewards and the best of n samples"

    reward_model: str | None = free(
        None,
        "A result of stage rm, which gives a prediction's answers the score `reward`, or rewards GRPO's completions.",
    )
    best_of_n_dir: str | None = free(
        None, "The folder in which a prediction writes its best samples as datasets for SFT and for DPO."
    )
    best_of_n_metric: str | None = free(
        None,
        "The score that ranks a row's samples. With `-` before its name, the lowest is the best. "
        "Default: `reward`, or else the first score that is shown.",
    )
    best_of_n_threshold: float | None = free(
        None, "The score that a row's best sample must reach. With it, SFT also takes a row whose samples all tie."
    )

    @property
    def best_of_n_score(self) -> str:
        """The name in `best_of_n_metric` as a line's `scores` have it."""
        return (self.best_of_n_metric or "").removeprefix("-").removeprefix("predict_")

    @property
    def best_of_n_prefers_greater(self) -> bool:
        return not (self.best_of_n_metric or "").startswith("-")


class CommandKeys(Keys):
    title: ClassVar[str] = "Other commands"

    export_dir: str | None = free(None, "`mmsp export`: the folder to make.")
    export_adapter: bool = free(False, "`mmsp export`: write a LoRA adapter as it is, without merging it.")
    export_legacy_format: bool = free(False, "`mmsp export`: the same as `save_safetensors: false`.")
    predict_dir: str | None = free(None, "`mmsp predict`: the folder for its files. Default: `output_dir`.")
    max_predict_samples: int | None = free(
        None, "`mmsp predict`: answer only this many rows of each dataset. Default: all.", ge=1
    )
    video: str | None = free(None, "`mmsp chat`: the video file to ask about.")
    verify_rows: int = free(4, "`mmsp verify`: the rows to take from each dataset.", ge=1)
    verify_cutoff_len: int = free(1024, "`mmsp verify`: those rows are shortened to this many tokens.", ge=2)
    verify_real_weights: bool = free(False, "`mmsp verify`: use the model itself, and not a small random copy.")
    server_name: str = free("127.0.0.1", "`mmsp preview`: the address to listen on.")
    server_port: int | None = free(None, "`mmsp preview`: its port. Default: a free one from 7860.", ge=1, le=65535)
    node_size: int = free(8, "`mmsp plan` and `mmsp preview`: the GPUs in one node.", ge=1)
    world_size: Annotated[tuple[Annotated[int, Field(ge=1, le=16384)], ...], BeforeValidator(one_or_several)] = free(
        (),
        "`mmsp plan` and `mmsp preview`: the number of GPUs, or several to compare. "
        "Default: enough whole nodes for one group.",
    )
    gpu_memory_gib: float | None = free(
        None, "`mmsp plan` and `mmsp preview`: the memory of one GPU. Default: the profile's.", gt=0, le=10**6
    )
    host_memory_gib: float | None = free(
        None,
        "`mmsp plan` and `mmsp preview`: a node's host memory. Default: 128 for each GPU, or 64 for one of up to 32.",
        gt=0,
        le=10**7,
    )
    plan_dir: str = free(".", "`mmsp plan` and `mmsp compare`: the folder for their files.")
    calibrate: bool = free(False, "`mmsp plan`: measure this cluster, and write `profile.json`.")
