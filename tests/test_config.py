from pathlib import Path

import pytest

from mmsp.config import load_config, parse_arguments
from mmsp.errors import UserError


def test_overrides_in_every_spelling(tmp_path):
    path = tmp_path / "lr=1.yaml"
    path.write_text("learning_rate: 1e-5\ntemplate: null\ndataset: a, b\nseed: 1\nimage_resolution: 4096\n")
    arguments = ["seed=2", "--bf16", "--cutoff_len", "99", "--plot_loss", "False", "--local_rank=3", "output_dir=007"]
    config = parse_arguments([str(path), *arguments, "lr_scheduler_kwargs={min_lr: 0.1}"])
    assert (config.learning_rate, config.template, config.dataset, config.seed) == (1e-5, None, ("a", "b"), 2)
    assert (config.bf16, config.cutoff_len, config.plot_loss, config.output_dir) == (True, 99, False, "007")
    assert (config.image_max_pixels, config.lr_scheduler_kwargs) == (4096, {"min_lr": 0.1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learning_rat=1"], "Unknown key learning_rat. Did you mean learning_rate?"),
        (["cutoff_len=long"], "cutoff_len is 'long'"),
        (["learning_rate=nan"], "learning_rate is 'nan'"),
        (["sequence_parallel_size=0"], "sequence_parallel_size is '0'"),
        (["quantization_bit=4"], "quantization_bit: mmsp does not support quantisation"),
        (["stage=ppo"], "stage is 'ppo'"),
        (["video_min_pixels=900", "video_max_pixels=800"], "video_min_pixels"),
        (["absent.yaml"], "Cannot read the config absent.yaml"),
        (["a.yaml", "b.yaml"], "Unexpected argument b.yaml"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        parse_arguments(arguments)


@pytest.mark.parametrize("text", ["a: [", "- a list", ""])
def test_a_file_that_is_no_config_is_named(text, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"bad\.yaml"):
        load_config(tmp_path / "bad.yaml")


def test_a_key_that_changes_nothing_gets_a_notice():
    (notice,) = load_config(flash_attn="fa2", use_galore=False).notices
    assert notice.startswith("flash_attn")


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("examples/*.yaml")), ids=lambda path: path.name)
def test_examples_load(path):
    config = load_config(path)
    assert config.model_name_or_path and config.dataset and config.output_dir
