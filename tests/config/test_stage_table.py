"""A config says what its stage needs before torch is imported, so it cannot ask the method."""

import pytest

from mmsp.commands.assembly.methods import METHODS, make_method
from mmsp.config import load_config
from mmsp.config.stages import STAGES
from mmsp.methods.preference import LOSSES

CASES = [{"stage": stage} for stage in STAGES]
CASES += [{"stage": "dpo", "pref_loss": loss} for loss in LOSSES]
CASES += [{"stage": "grpo", "beta": 0.1}, {"stage": "gkd", "lmbda": 0}]


def test_each_stage_has_a_method():
    assert STAGES.keys() == METHODS.keys()


@pytest.mark.parametrize("keys", CASES, ids=str)
def test_the_table_and_the_method_agree(keys):
    config = load_config(**keys)
    method = make_method(config)
    assert config.has_reference == method.needs_reference
    assert config.samples_completions == method.samples_answers
