"""The keys for datasets, their media and their batches."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, PositiveFloat, field_validator

from mmsp.config.keys.fields import Keys, Names, announced, fixed, free, location, split_commas
from mmsp_processors.formats.locating import public_url


class DataKeys(Keys):
    title: ClassVar[str] = "Data"

    dataset: Names = location((), "The training data: names in `dataset_info.json`, files or folders, between commas.")
    eval_dataset: Names = free((), "The evaluation data, written as `dataset` is.")
    val_size: float = fixed(0.0, "Rows of `dataset` to hold out for evaluation. A value below 1 is a fraction.", ge=0)
    val_by_media: bool = fixed(True, "Hold out all rows of a video, an image or a document together.")
    dataset_dir: str = location("data", "The folder that holds `dataset_info.json`.")
    media_dir: str | None = location(None, "The folder that relative media paths start from. Default: `dataset_dir`.")
    recognize_datasets: bool = fixed(
        True,
        "Read a published dataset with its preset, and refuse a multiple-choice row whose options or video are not "
        "read. It is off for a run or a `tokenized_path` that began without it.",
    )
    subtitles: Literal["none", "prompt", "interleaved"] | None = fixed(
        None,
        "Where the subtitles of a row's video go: nowhere, in a list after the video, or between its frames. "
        "A dataset's entry overrides it. Default: as the dataset's preset says, or else `none`.",
    )
    template: str | None = fixed(None, "The name of a chat template. Default: the model's own template.")
    default_system: str | None = fixed(None, "The system message for rows that have none.")
    enable_thinking: bool | Literal["auto"] | None = fixed(
        "auto",
        "For models that think. `auto` is true if any answer of the training data has thoughts, and false otherwise. "
        "If true, an answer without thoughts gets an empty thinking block, which is trained on. "
        "If null, that block is part of the prompt. If false, thoughts are also removed from the answers, with a named "
        "template or from Qwen3.5 on.",
    )
    cutoff_len: int = fixed(2048, "The most tokens in one sample. Shorter samples are not padded.", ge=2)
    max_samples: int | None = fixed(None, "Use only this many rows of each dataset in a run.", ge=1)
    streaming: bool = fixed(False, "Read only as many rows of a Hub dataset as `max_steps` needs.")
    train_on_prompt: bool = fixed(False, "In SFT, compute the loss on the text of the prompts too.")
    mask_history: bool = fixed(False, "In SFT, compute the loss on the last answer only.")
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] = fixed(
        "concat", "Join the datasets, or draw from them in turn until the first (under) or last (over) is used up."
    )
    interleave_probs: Annotated[tuple[PositiveFloat, ...], BeforeValidator(split_commas)] = fixed(
        (), "The probability of drawing from each dataset. Default: they take turns."
    )
    tokenized_path: str | None = location(
        None, "The folder of the preprocessed samples. Default: under `~/.cache/mmsp`."
    )
    overwrite_cache: bool = free(False, "Preprocess again even if nothing has changed.")
    preprocessing_num_workers: int | None = free(None, "Worker processes. Default: one per core, up to 32.", ge=0)
    max_skipped_ratio: float = free(
        0.01, "Bad rows are skipped and listed up to this fraction of each dataset. More stop the run.", ge=0, le=1
    )
    skip_media: Names = announced(
        (), "Leave out the rows that use these media files. A resumed run may add to the list."
    )
    skip_rows: Names = announced(
        (), "Leave out these rows, each written `DATASET:ROW`. A resumed run may add to the list."
    )

    @property
    def has_separate_test_data(self) -> bool:
        """Whether the config names rows to train on, and others to score. `max_samples` then limits training."""
        return bool(self.dataset and (self.eval_dataset or self.val_size))

    @field_validator("skip_media")
    @classmethod
    def _without_logins(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """An entry is only ever compared, so a URL's digest serves as well as its password or signature."""
        return tuple(public_url(name) for name in names)


class MediaKeys(Keys):
    title: ClassVar[str] = "Images and videos"

    image_max_pixels: int = fixed(768 * 768, "Larger images are scaled down to this area.", ge=1)
    image_min_pixels: int = fixed(32 * 32, "Smaller images are scaled up to this area.", ge=1)
    video_max_pixels: int = fixed(256 * 256, "Larger frames are scaled down to this area.", ge=1)
    video_min_pixels: int = fixed(16 * 16, "Smaller frames are scaled up to this area.", ge=1)
    video_fps: float = fixed(2.0, "Frames taken per second of video.", gt=0)
    video_maxlen: int = fixed(128, "The most frames of one video. They are spread over its whole length.", ge=2)
    video_backend: Literal["pyav", "decord"] = free("pyav", "Files that decord misreads always go to PyAV.")
    decode_timeout: float = free(600, "The most seconds that seeking to one frame and decoding it may take.", gt=0)
    check_media: bool = free(False, "Decode every chosen frame while preprocessing, to find damaged files early.")
    allow_urls: bool = free(False, "Download the http and https URLs in media columns while preprocessing.")
    dataloader_num_workers: int = free(0, "Decoding threads per rank. 0 is the rank's share of the node's cores.", ge=0)
    vision_scope: Literal["local", "replicated"] = free(
        "local", "Whether a rank decodes and encodes only its own frames, or all frames of its group."
    )
    feature_cache_gb: float = free(
        100, "Disk space for a frozen tower's features, up to a quarter of what is free. 0 keeps none.", ge=0
    )


class BatchKeys(Keys):
    title: ClassVar[str] = "Batches and steps"

    global_batch_size: int | None = fixed(
        None, "Rows per step. Default: per-device batch size x accumulation steps x sequence-parallel groups.", ge=1
    )
    per_device_train_batch_size: int = fixed(8, "A factor of the default `global_batch_size`.", ge=1)
    gradient_accumulation_steps: int = fixed(1, "A factor of the default `global_batch_size`.", ge=1)
    num_train_epochs: float = announced(3.0, "The number of passes over the data.", gt=0)
    max_steps: int = announced(-1, "If positive, the number of steps. It overrides `num_train_epochs`.")
    seed: int = fixed(42, "The seed of the data's order, new LoRA weights, dropout and sampling.", ge=0, lt=2**32)
    data_seed: int | None = fixed(None, "The seed of the data's order alone. Default: `seed`.", ge=0, lt=2**32)
    disable_shuffling: bool = fixed(False, "Take the rows in the order of their files.")
    dataloader_drop_last: bool = fixed(False, "Leave out an epoch's last batch if it is not full.")
    packing: bool | None = fixed(
        None, "Pack rows up to `cutoff_len` tokens, and count each pack as one row. Default: only in the stage pt."
    )
    neat_packing: bool = fixed(False, "The same as `packing`, since packed rows never attend to each other.")
    group_by_media: bool = fixed(False, "Put rows about the same image or video in one batch, and compute it once.")
    share_prefix: bool = free(True, "Compute a pair's prompt, or the media of `group_by_media`, only once.")
