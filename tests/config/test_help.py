"""The help finds every key, and a suggestion leads only to a key that works."""

import re

import pytest

from mmsp import train
from mmsp.config import Config, load_config
from mmsp.config.compatibility import FOREIGN, SWIFT_KEYS, suggestion
from mmsp.config.foreign_keys import ALIASES
from mmsp.config.key_help import COMMON_KEYS, about
from mmsp.config.swift.table import Becomes
from mmsp.errors import UserError

ALL_NAMES = [name for name in (*Config.model_fields, *FOREIGN, *SWIFT_KEYS) if not name.endswith("*")]


def test_the_help_shows_the_common_keys_with_their_defaults(capsys):
    assert train.main(["config.yaml", "--help"]) == 0
    shown = capsys.readouterr().out
    assert "\n  cutoff_len=2048 " in shown and "mmsp train --help WORD" in shown
    assert set(" ".join(COMMON_KEYS.values()).split()) <= Config.model_fields.keys()


@pytest.mark.parametrize(
    ("word", "shown"),
    [
        ("lora", "lora_rank=8"),
        ("--freeze-vit", "freeze_vision_tower=true"),
        ("image_dir", "media_dir"),
        ("FPS_MAX_FRAMES", "video_maxlen=128"),
        ("lora_alpha", "ms-swift, the default for a new adapter is 32"),
        ("use_galore", "Refused"),
        ("attn_impl", "Accepted with a notice"),
        ("model_kwargs", "VIDEO_MAX_PIXELS"),
        ("lora_rnak", "Did you mean lora_rank?"),
    ],
)
def test_a_word_after_help_is_looked_up(word, shown, capsys):
    assert train.main(["--help", word]) == 0
    assert shown in " ".join(capsys.readouterr().out.split())


def test_the_help_knows_every_name_and_repeats_no_token():
    assert [name for name in ALL_NAMES if name not in about([name])] == []
    assert set(re.findall(r"^  (\w+)", about(["all"]), re.MULTILINE)) == set(Config.model_fields)
    assert "hunter2" not in about(["hf_hub_token=hunter2", "hunter2"])


def test_a_suggestion_leads_only_to_a_key_that_works():
    translated = {name for name, listed in SWIFT_KEYS.items() if isinstance(listed.explanation, Becomes)}
    working = {*Config.model_fields, *ALIASES, *translated, "max_length"}
    # The closest name is the only one that is ever suggested, so a typo of each other key must find nothing.
    assert [name for name in set(ALL_NAMES) - working if suggestion(f"{name}_", Config.model_fields)] == []
    with pytest.raises(UserError, match=r"^Unknown key use_galor\.$"):
        load_config(use_galor=True)
    with pytest.raises(UserError, match="Did you mean freeze_vit"):
        load_config(freez_vit=True)
