"""The experts' layouts in files, their LoRA, and their checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmsp.commands import assembly
from mmsp.config import load_config
from mmsp.export import export
from mmsp_models.errors import ModelError
from mmsp_models.weights.saving import save_model
from mmsp_models.weights.source import Source
from stock import experts, published, reference
from stock.layouts import rewritten, transposed
from support import commands, watchers
from support.data import TEXT_ROWS
from support.runs import assert_same_step, step_gradients, train

TEXT, VL, HYBRID = "qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe"
ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 1, "max_steps": 3}


@pytest.mark.parametrize("layout", ["by expert", "fused", "transposed"])
def test_a_model_is_read_as_transformers_reads_it_and_saved_as_it_came(layout, tiny, tmp_path):
    folder = {
        "by expert": lambda: tiny(TEXT),
        "fused": lambda: rewritten(tiny(HYBRID), tmp_path / "base", lambda _, tensor: tensor),
        "transposed": lambda: transposed(tiny(VL), tmp_path / "base"),
    }[layout]()
    source, loaded, stored = (
        Source(str(folder)),
        reference.load(folder).state_dict(),
        load_file(folder / "model.safetensors"),
    )
    assert any(".experts.0." in name for name in stored) == (layout == "by expert")
    torch.testing.assert_close({name: source.read(name) for name in source.tensors}, loaded, rtol=0, atol=0)
    name = next(name for name in loaded if name.endswith("gate_up_proj"))
    assert torch.equal(source.read(name, slice(2, 4)), loaded[name][2:4])
    (tmp_path / "saved").mkdir()
    save_model(source, ((name, 2 * tensor) for name, tensor in loaded.items()), tmp_path / "saved", None)
    doubled = {name: 2 * tensor for name, tensor in stored.items()}
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), doubled, rtol=0, atol=0)


def test_a_missing_expert_is_named(tiny, tmp_path):
    tensors = load_file(shutil.copytree(tiny(TEXT), tmp_path / "base") / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.2.up_proj.weight"]
    save_file(tensors, tmp_path / "base/model.safetensors")
    with pytest.raises(ModelError, match=r"lack the tensor model.layers.0.mlp.experts.2.up_proj.weight"):
        Source(str(tmp_path / "base")).read("lm_head.weight")


def with_ranks_too_many_to_batch():
    from mmsp_models.layers import experts

    experts._MOST_BATCHED_RANKS = 0


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "world", "parameters", "modules", "keys"),
    [
        (VL, 4, ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"], ["q_proj"], {"engine": "fsdp"}),
        (TEXT, 2, ["experts.gate_up_proj"], [], {"watch": watchers.small_chunks_and_offloads}),
        (TEXT, 2, ["experts.gate_up_proj", "experts.down_proj"], [], {"watch": with_ranks_too_many_to_batch}),
    ],
)
def test_lora_on_experts_trains_loads_and_merges_as_in_peft(
    family, world, parameters, modules, keys, tiny, dataset, tmp_path
):
    base = transposed(tiny(VL), tmp_path / "base") if family == VL else tiny(family)
    adapter = experts.make_adapter(base, tmp_path / "adapter", parameters, modules)
    keys = (
        keys | dataset(TEXT_ROWS) | {"finetuning_type": "lora", "adapter_name_or_path": str(adapter), "save_steps": 1}
    )
    result = train(world, base, tmp_path / "out", sequence_parallel_size=2, expert_parallel_size=2, **keys)
    model, trained = (reference.load_with_adapter(base, folder) for folder in (adapter, result.folder))
    loss = reference.sft_loss(model, [reference.model_inputs(base, row) for row in TEXT_ROWS])
    assert_same_step(result.log[0], step_gradients(model, trained), (loss.item(), reference.gradients(model, loss)))

    merged = trained.merge_and_unload().state_dict()
    for name, place in (("output_dir", result.folder), ("resume_from_checkpoint", result.folder / "checkpoint-1")):
        export(load_config(**{name: str(place)}, export_dir=str(tmp_path / name)))
        torch.testing.assert_close(reference.load(tmp_path / name).state_dict(), merged, rtol=1e-4, atol=1e-3)


@pytest.mark.ranks
@pytest.mark.parametrize("family", [TEXT, HYBRID])
def test_all_covers_the_experts_and_peft_loads_it_despite_dropout(family, tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | {"finetuning_type": "lora", "lora_dropout": 0.1, "freeze_vision_tower": True}
    result = train(1, tiny(family), tmp_path / "out", watchers.said, freeze_multi_modal_projector=True, **keys)
    model = reference.load_with_adapter(tiny(family), result.folder)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert all(parameter.any() for name, parameter in trained.items() if "lora_B" in name)
    assert len(trained) == len(load_file(result.folder / "adapter_model.safetensors"))
    count, of_experts = (sum(p.numel() for name, p in trained.items() if part in name) for part in ("", ".experts."))
    (line,) = (line for line in result.watched[0] if line.startswith("Training "))
    assert line.startswith(f"Training {count:,} of") and f": experts {of_experts:,}," in line and "routers" not in line


@pytest.mark.parametrize(
    ("targets", "kinds"),
    [
        ("q_proj", set()),
        ("down_proj", {"experts.down_proj"}),
        ("gate_proj,up_proj", {"experts.gate_up_proj"}),
        ("experts", {"experts.gate_up_proj", "experts.down_proj"}),
        ("all,gate", {"experts.gate_up_proj", "experts.down_proj", "gate.weight"}),
        ("up_proj", None),
    ],
)
def test_lora_target_reaches_experts_by_their_usual_names(targets, kinds, tiny):
    config = load_config(model_name_or_path=str(tiny(VL)), lora_target=targets)
    if kinds is None:
        with pytest.raises(ModelError, match="only one of gate_proj and up_proj"):
            assembly.make_policy(config)
    else:
        assert {
            name.partition(".mlp.")[2] for name in assembly.make_policy(config).lora.config.target_parameters or ()
        } == kinds


def test_an_adapter_from_elsewhere_merges_beside_an_mtp_layer(tiny, tmp_path):
    """Its router is listed as a module, as under transformers 4."""
    base = rewritten(tiny(TEXT), tmp_path / "base", lambda _, tensor: tensor)
    adapter = experts.make_adapter(base, tmp_path / "adapter", ["mlp.experts.down_proj"], ["q_proj", "gate"])
    merged = reference.load_with_adapter(base, adapter).merge_and_unload().state_dict()
    older = {"target_modules": ["q_proj", "gate"], "target_parameters": ["mlp.experts.down_proj"]}
    (adapter / "adapter_config.json").write_text(
        json.dumps(json.loads((adapter / "adapter_config.json").read_text()) | older)
    )
    mtp = {"mtp.layers.0.mlp.experts.down_proj": torch.randn(6, 64, 24)}
    save_file(load_file(base / "model.safetensors") | mtp, base / "model.safetensors", {"format": "pt"})
    config = load_config(
        model_name_or_path=str(base), adapter_name_or_path=str(adapter), export_dir=str(tmp_path / "export")
    )
    assert assembly.make_policy(config).family.decoder.layers[0].mlp.gate.lora_scales == {
        "weight": pytest.approx(1 / 3)
    }
    export(config)
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), merged | mtp)


def assert_merges_and_goes_on(base, adapter, merged, dataset, tmp_path):
    """`merged` is the stock model with the adapter's change in its weights."""
    exported = commands.export(tmp_path / "export", model_name_or_path=base, adapter_name_or_path=adapter)
    torch.testing.assert_close(reference.load(exported).state_dict(), merged.state_dict())
    keys = dataset(TEXT_ROWS) | {"adapter_name_or_path": adapter, "learning_rate": 0, "max_steps": 1}
    log = commands.train(tmp_path / "out", model_name_or_path=base, global_batch_size=len(TEXT_ROWS), **keys)
    loss = reference.sft_loss(merged, [reference.model_inputs(base, row) for row in TEXT_ROWS])
    assert log[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    continued = reference.load_with_adapter(base, tmp_path / "out").merge_and_unload()
    torch.testing.assert_close(continued.state_dict(), merged.state_dict())


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6} | config))
    save_file(
        {f"base_model.model.{name}": value for name, value in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder


def test_an_adapter_for_each_expert_apart_merges_and_goes_on(tiny, dataset, tmp_path):
    """These are the files of peft 0.15 under transformers 4, where each expert had three linear layers."""
    torch.manual_seed(0)
    base = tiny(TEXT)
    weights, tensors = load_file(base / "model.safetensors"), {}
    for name in [name for name in weights if ".experts." in name and ".experts.3." not in name]:
        layer = name.removesuffix(".weight")
        rank = 2 if layer.endswith("experts.1.up_proj") else 4
        a = tensors[f"{layer}.lora_A.weight"] = 0.1 * torch.randn(rank, weights[name].size(1))
        b = tensors[f"{layer}.lora_B.weight"] = 0.1 * torch.randn(weights[name].size(0), rank)
        weights[name] = weights[name] + 6 / rank**0.5 * b @ a
    config = {"target_modules": ["gate_proj", "up_proj", "down_proj"], "rank_pattern": {"experts.1.up_proj": 2}}
    adapter = write_adapter(tmp_path / "adapter", tensors, use_rslora=True, **config)
    merged = shutil.copytree(base, tmp_path / "merged")
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    assert_merges_and_goes_on(base, adapter, reference.load(merged), dataset, tmp_path)
    published.edit(adapter / "adapter_config.json", use_dora=True)
    with pytest.raises(ModelError, match="use_dora true, which mmsp cannot apply to experts"):
        commands.export(tmp_path / "refused", model_name_or_path=base, adapter_name_or_path=adapter)


def test_experts_lora_of_peft_0_18_merges_and_goes_on(tiny, dataset, tmp_path):
    """That release took a matrix's outputs for its inputs. Only down_proj shows it, as gate_up_proj is square."""
    torch.manual_seed(0)
    base = tiny(TEXT, mlp=32)
    model, tensors = reference.load(base), {}
    for name, weight in model.named_parameters():
        if ".experts." in name:
            count, outputs, inputs = weight.shape
            wrapper = name.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
            a = tensors[f"{wrapper}.lora_A.weight"] = 0.1 * torch.randn(count * 4, outputs)
            b = tensors[f"{wrapper}.lora_B.weight"] = 0.1 * torch.randn(inputs, 4 * count)
            weight.data += 6 / 4 * torch.einsum("ero,ire->eoi", a.view(count, 4, outputs), b.view(inputs, 4, count))
    config = {"peft_version": "0.18.1", "target_modules": []}
    both = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapter = write_adapter(tmp_path / "adapter", tensors, target_parameters=both, **config)
    assert_merges_and_goes_on(base, adapter, model, dataset, tmp_path)

    square = {name.replace(".base_layer", ""): value for name, value in tensors.items() if ".base_layer" in name}
    unclear = write_adapter(tmp_path / "unclear", square, target_parameters=both[:1], **config)
    with pytest.raises(ModelError, match=r"peft before 0\.19"):
        commands.export(tmp_path / "refused", model_name_or_path=base, adapter_name_or_path=unclear)


@pytest.mark.ranks
def test_a_run_resumes_under_other_sizes_and_engines(tiny, dataset, tmp_path):
    """Three experts are cut unevenly over two ranks at first. The truth is three steps of torch's AdamW."""
    base, keys = tiny("qwen3_5_moe_text"), dataset(TEXT_ROWS) | ADAM | {"save_steps": 1}
    legs = [(4, {"expert_parallel_size": 2}), (3, {"expert_parallel_size": 3, "engine": "replicated"}), (2, {})]
    for step, (world, sizes) in enumerate(legs, start=1):
        result = train(world, base, tmp_path / "out", **keys | sizes | {"max_steps": step})
    model = reference.load(base)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4, weight_decay=0)
    for line in result.log:
        loss = reference.sft_loss(model, [reference.model_inputs(base, row) for row in TEXT_ROWS])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert len(result.log) == 3
    torch.testing.assert_close(reference.load(result.folder).state_dict(), model.state_dict(), rtol=0, atol=1e-5)
