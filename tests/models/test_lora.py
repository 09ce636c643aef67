"""An adapter that peft made is merged and continued with peft's logits, or refused by name."""

import shutil
from dataclasses import fields

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from mmsp.commands.assembly import make_policy
from mmsp.config import load_config
from mmsp.errors import USER_ERRORS
from mmsp.export import export
from mmsp_models.adapters import config as adapter_config
from stock import published, reference
from support.data import TEXT_ROWS
from support.runs import train

IDS = torch.arange(40)[None]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


def make(base, folder, save_embedding_layers=False, **options):
    """With every trained tensor moved from its first value."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options)
    model = peft.get_peft_model(reference.load(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def change_weights(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def merge(base, adapter):
    folder = adapter.with_name("export")
    export(load_config(model_name_or_path=str(base), adapter_name_or_path=str(adapter), export_dir=str(folder)))
    return reference.load(folder)


def design(base, adapter):
    config = load_config(model_name_or_path=str(base), adapter_name_or_path=str(adapter))
    return make_policy(config)


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours.eval()(IDS).logits, theirs.eval()(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"lora_bias": True, "use_rslora": True, "fan_in_fan_out": True, "layers_to_transform": [1]}),
        ("qwen2_5_vl", {"use_dora": True, "target_modules": ["q_proj", "down_proj", "qkv"]}),
        (
            "qwen3",
            {
                "rank_pattern": {"v_proj": 2},
                "alpha_pattern": {r"layers\.1\..*q_proj": 20},
                "exclude_modules": ["0.self_attn.v_proj"],
                "modules_to_save": ["embed_tokens", "norm"],
                "init_lora_weights": "orthogonal",
                "save_embedding_layers": True,
            },
        ),
    ],
)
def test_an_adapter_is_merged_and_continued_as_in_peft(family, options, tiny, media, dataset, tmp_path):
    base = tiny(family)
    adapter = make(base, tmp_path / "adapter", **options)
    theirs = reference.load_with_adapter(base, adapter)
    assert_same_logits(merge(base, adapter), theirs)
    keys = {"finetuning_type": "lora", "adapter_name_or_path": str(adapter), "learning_rate": 0, "save_steps": 1}
    result = train(1, base, tmp_path / "run/out", **dataset(TEXT_ROWS), **keys)
    loss = reference.sft_loss(theirs, [reference.model_inputs(base, row) for row in TEXT_ROWS])
    assert result.log[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_logits(reference.load_with_adapter(base, result.folder), theirs)
    export(load_config(resume_from_checkpoint=str(result.folder / "checkpoint-1"), export_dir=str(tmp_path / "again")))
    assert_same_logits(reference.load(tmp_path / "again"), theirs)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "ensure_weight_tying"),
        ({"init_lora_weights": "mica"}, "init_lora_weights"),
        (
            {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_dora": True},
            "has LoRA on (lm_head|model.emb)",
        ),
        ({"trainable_token_indices": [9, 3]}, "trainable_token_indices"),
        ({"trainable_token_indices": {"lm_head": [9, 3]}}, "trainable_token_indices"),
        ({}, "replaces model.norm.weight"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_what_can_only_be_merged(options, named, tiny, tmp_path):
    base = tiny("qwen3")
    adapter = make(base, tmp_path / "adapter", **options)
    if not options:
        norm = 2 * load_file(base / "model.safetensors")["model.norm.weight"]
        change_weights(adapter, lambda tensors: tensors | {"base_model.model.model.norm.weight": norm})
    assert_same_logits(merge(base, adapter), reference.load_with_adapter(base, adapter))
    with pytest.raises(USER_ERRORS, match=named):
        design(base, adapter)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("qwen2", {"bias": "all"}, "bias all"),
        ("qwen3_vl", {"target_modules": ["proj", "pos_embed"], "use_dora": True}, "has LoRA on model.visual.p"),
    ],
)
def test_biases_and_convolutions_merge_as_in_peft(family, options, named, tiny, tmp_path):
    base = tiny(family)
    adapter = make(base, tmp_path / "adapter", **options)
    theirs = reference.load_with_adapter(base, adapter).merge_and_unload()
    torch.testing.assert_close(merge(base, adapter).state_dict(), theirs.state_dict())
    with pytest.raises(USER_ERRORS, match=named):
        design(base, adapter)


def test_a_bias_that_the_base_has_no_place_for_is_not_merged(tiny, tmp_path):
    with pytest.warns(UserWarning, match="lora_bias"):
        adapter = make(tiny("qwen3"), tmp_path / "adapter", lora_bias=True)
    with pytest.raises(USER_ERRORS, match="lora_bias"):
        merge(tiny("qwen3"), adapter)


def test_patterns_for_the_former_names_of_a_vl_model_hold(tiny, tmp_path):
    base, layer = tiny("qwen2_vl"), "layers.1.self_attn.q_proj"
    adapter = make(base, tmp_path / "adapter", alpha_pattern={layer: 30})
    theirs = reference.load_with_adapter(base, adapter)
    change_weights(adapter, lambda tensors: {name.replace("language_model.", ""): t for name, t in tensors.items()})
    published.edit(adapter / CONFIG, alpha_pattern={f"model.{layer}": 30}, target_modules=r"model\.layers.*[qv]_proj")
    assert_same_logits(merge(base, adapter), theirs)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return make(tiny("qwen3"), tmp_path_factory.mktemp("plain"))


REFUSED = [
    *(
        ("init_lora_weights", start)
        for start in ("pissa", "pissa_niter_4", "olora", "corda", "astra", "loftq", "lora_ga")
    ),
    *(("peft_type", kind) for kind in ("IA3", "ADALORA", "PROMPT_TUNING", "OF_A_LATER_PEFT")),
    *((key, True) for key in ("use_qalora", "of_a_later_peft")),
    *((key, {"size": 2}) for key in ("use_bdlora", "megatron_config", "arrow_config", "kasa_config", "velora_config")),
    ("monteclora_config", {}),
    ("bias", "of_a_later_peft"),
    ("task_type", "SEQ_CLS"),
    ("alora_invocation_tokens", [3]),
    ("layer_replication", [[0, 2], [0, 2]]),
    ("target_parameters", ["mlp.up_proj.weight"]),
    ("target_modules", ["q_proj"]),
    ("exclude_modules", ["q_proj"]),
    ("layers_to_transform", [0]),
]


@pytest.mark.parametrize("use", [merge, design])
def test_every_other_field_is_refused_by_name(use, plain, tiny, tmp_path):
    adapter = shutil.copytree(plain, tmp_path / "adapter")
    for key, value in REFUSED:
        shutil.copy(plain / CONFIG, adapter)
        published.edit(adapter / CONFIG, **{key: value})
        with pytest.raises(USER_ERRORS, match=rf" {key}\b"):
            use(tiny("qwen3"), adapter)
    accepted = f"{adapter_config._HONOURED} {adapter_config._WITHOUT_BEARING}".split()
    assert {field.name for field in fields(peft.LoraConfig)} <= {*accepted, *dict(REFUSED)}
    shutil.copy(plain / CONFIG, adapter)
    published.edit(adapter / CONFIG, of_a_later_peft=None, use_something=False)
    assert use(tiny("qwen3"), adapter)


@pytest.mark.parametrize("use", [merge, design])
def test_no_tensor_is_dropped_or_made_up(use, plain, tiny, tmp_path):
    adapter, tensors = shutil.copytree(plain, tmp_path / "adapter"), load_file(plain / WEIGHTS)
    a, b = f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight"
    for changed, message in (
        (tensors | {f"{LAYER}.lora_B.bias": torch.ones(64)}, "q_proj.lora_B.bias, which .* lacks"),
        (tensors | {f"{LAYER}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector, which .* lacks"),
        (tensors | {"base_model.model.score.weight": torch.ones(1, 64)}, "score.weight, which .* lacks"),
        (tensors | {a.replace("layers.0", "layers.7"): torch.ones(4, 64)}, "layers.7.*, which .* lacks"),
        (tensors | {a: torch.ones(0)}, "is empty .* ZeRO-3"),
        (tensors | {a: torch.ones(8, 64), b: torch.ones(64, 8)}, r"is \[8, 64\]"),
        ({name: tensor for name, tensor in tensors.items() if name != a}, "q_proj.lora_B.weight, which .* lacks"),
        ({name: tensor for name, tensor in tensors.items() if name != b}, "lacks the tensor .*q_proj.lora_B"),
    ):
        save_file(changed, adapter / WEIGHTS)
        with pytest.raises(USER_ERRORS, match=message):
            use(tiny("qwen3"), adapter)
    for name in (CONFIG, WEIGHTS):
        shutil.copytree(plain, adapter, dirs_exist_ok=True)
        (adapter / name).write_text("{")
        with pytest.raises(USER_ERRORS, match=f"Cannot read .*{name}"):
            use(tiny("qwen3"), adapter)


@pytest.mark.parametrize(
    ("family", "named", "spelled_out"),
    [
        ("qwen2_5_vl", "q_proj,merger", "q_proj,merger.mlp.0,merger.mlp.2"),
        ("qwen2_5_vl", "all-linear", "all"),
        ("qwen3_moe", "mlp", "gate_proj,up_proj,down_proj"),
    ],
)
def test_a_modules_name_stands_for_the_layers_in_it(family, named, spelled_out, tiny):
    def trained(targets):
        keys = {"model_name_or_path": str(tiny(family)), "lora_target": targets, "freeze_multi_modal_projector": False}
        return [
            name for name, weight in make_policy(load_config(**keys)).family.named_parameters() if weight.requires_grad
        ]

    assert trained(named) == trained(spelled_out)
