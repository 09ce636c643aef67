"""The keys that say which model trains, and how."""

import os
from typing import ClassVar, Literal

from mmsp.config.keys.fields import (
    Bits,
    Keys,
    Names,
    announced,
    fixed,
    free,
    location,
    secret,
    split_commas,
)
from mmsp.config.stages import STAGES, Stage


class ModelKeys(Keys):
    title: ClassVar[str] = "Model"

    model_name_or_path: str = location(
        "", "The model's folder or its name on the Hugging Face Hub, or any folder that a run or an export has made."
    )
    model_revision: str | None = location(None, "The branch, tag or commit on the Hub.")
    cache_dir: str | None = free(None, "The folder for models and adapters that are downloaded from the Hub.")
    rope_scaling: Literal["yarn", "linear"] | None = fixed(
        None, "Extend the model's context length to `cutoff_len`. Dynamic scaling cannot be sharded exactly."
    )
    sliding_window: int | None = fixed(
        None, "Let each token attend to only this many, itself included. Default: as the model's config says.", ge=2
    )
    max_window_layers: int | None = fixed(
        None, "The first layers, which keep full attention. Default: 0, or as in a model that has a window.", ge=0
    )
    adapter_name_or_path: str | None = location(
        None, "A LoRA adapter to go on training, or to answer with. Of several, all but the last are merged in first."
    )
    create_new_adapter: bool = fixed(False, "Merge the last of `adapter_name_or_path` too, and train a new adapter.")
    inherit_settings: bool = fixed(
        True, "A run that starts from a trained model or adapter takes its settings, where the config states none."
    )
    ref_model: str | None = location(
        None, "The reference model of DPO and KTO. Default: the model that the run starts as."
    )
    ref_model_adapters: Names = location((), "Adapters on top of `ref_model`, or else on top of `model_name_or_path`.")
    ref_model_quantization_bit: Bits | None = fixed(None, "`quantization_bit` for a stated `ref_model`.")
    quantization_bit: Bits | None = fixed(
        None, "4 is QLoRA: the decoder's frozen matrices are held in 4 bits. Null turns off an adapter's own."
    )
    quantization_type: Literal["nf4", "fp4"] = fixed("nf4", "The 4-bit format of bitsandbytes.")
    double_quantization: bool = fixed(True, "Quantise the scales of the 4-bit blocks too.")
    add_tokens: Names = fixed((), "Words to add to the vocabulary. The embedding and the head then train.")
    add_special_tokens: Names = fixed((), "The same for special tokens, which `skip_special_tokens` leaves out.")
    resize_vocab: bool = fixed(False, "Enlarge the embedding and the head to the tokenizer's size, and train both.")
    hf_hub_token: str | None = secret("The access token for the Hugging Face Hub.")
    ms_hub_token: str | None = secret("The access token for ModelScope.")

    @property
    def adapters(self) -> list[str]:
        names = self.adapter_name_or_path or ""
        return [names] if os.path.isdir(names) else split_commas(names)

    @property
    def merged_adapters(self) -> list[str]:
        return self.adapters if self.create_new_adapter else self.adapters[:-1]

    @property
    def kept_adapter(self) -> str | None:
        """The last adapter stays apart from the weights, unless a new one is to be trained."""
        return self.adapters[-1] if self.adapters and not self.create_new_adapter else None

    @property
    def extends_vocabulary(self) -> bool:
        return bool(self.add_tokens or self.add_special_tokens or self.resize_vocab)


class MethodKeys(Keys):
    title: ClassVar[str] = "Method"

    stage: Literal[*STAGES] = fixed("sft", "The training objective.")  # type: ignore[valid-type]
    do_train: bool = free(
        True,
        "If false, the run only evaluates or predicts. With `do_predict` it is false by default, unless there "
        "is data both to train and to evaluate on.",
    )
    do_eval: bool = free(False, "Fail if there is no evaluation data, which is always evaluated at the end.")
    do_predict: bool = free(False, "After any training, do what `mmsp predict` does.")
    finetuning_type: Literal["lora", "full", "freeze"] = fixed(
        "lora", "Whether a LoRA adapter trains, or the model's own weights, or those of only some layers."
    )
    freeze_trainable_layers: int = fixed(2, "For `freeze`: the last layers that train, or if negative the first.")
    freeze_trainable_modules: Names = fixed(("all",), "For `freeze`: the parts of those that train, such as `mlp`.")
    freeze_extra_modules: Names = fixed((), "For `freeze`: other modules that train, such as `embed_tokens`.")
    lora_rank: int = fixed(8, "The rank of LoRA's matrices.", ge=1)
    lora_alpha: int | None = fixed(
        None, "LoRA's update is scaled by this over the rank. Default: twice the rank.", ge=1
    )
    lora_dropout: float = announced(0.0, "Dropout on LoRA's input. It is off in all stages but sft and pt.", ge=0, lt=1)
    lora_target: Names = fixed(
        ("all",), "Linear layers that get LoRA, such as `q_proj`. `all` is every unfrozen one, and the experts."
    )
    use_rslora: bool = fixed(False, "Divide `lora_alpha` by the square root of the rank, and not by the rank.")
    use_dora: bool = fixed(False, "Also train the length of each row of an adapted matrix, which is DoRA.")
    additional_target: Names = fixed((), "Modules that train in full beside LoRA, such as `embed_tokens`.")
    freeze_vision_tower: bool = fixed(True, "Freeze the vision tower's patch embedding and blocks.")
    freeze_multi_modal_projector: bool = fixed(True, "Freeze the projector, which Qwen calls the merger.")
    train_mm_proj_only: bool = fixed(False, "Train only the projector, whatever the `freeze_*` keys say.")
    freeze_language_model: bool = fixed(False, "Freeze a vision-language model's decoder, embedding and head.")
    moe_aux_loss_coef: float | None = announced(
        None, "The weight of the loss that balances a model's experts. Default: none, unless its config asks.", ge=0
    )

    @property
    def needs(self) -> Stage:
        """What the stage needs of a run."""
        return STAGES[self.stage]

    @property
    def predicts_tokens(self) -> bool:
        return self.needs.predicts_tokens


class PreferenceKeys(Keys):
    title: ClassVar[str] = "Preference losses"

    pref_loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo", "nca_pair"] = fixed("sigmoid", "The loss of DPO.")
    pref_beta: float = announced(0.1, "The beta of the preference loss, which scales the rewards.", gt=0)
    pref_ftx: float = announced(0.0, "The weight of an added SFT loss on the chosen answer.", ge=0)
    dpo_label_smoothing: float = announced(
        0.0, "For `sigmoid`: the probability that a pair is mislabelled.", ge=0, le=0.5
    )
    simpo_gamma: float = announced(0.5, "SimPO's target reward margin.")
    kto_chosen_weight: float = announced(1.0, "KTO's weight of desirable rows.", ge=0)
    kto_rejected_weight: float = announced(1.0, "KTO's weight of undesirable rows.", ge=0)
