"""Takes a config apart. The commands build what they need from these, and nothing below sees a whole config."""

from mmsp.commands.assembly.data import check_vocabulary, load_rows, make_preprocessor, make_sampler, settle_thinking
from mmsp.commands.assembly.models import (
    check_experts,
    check_installed,
    check_model_parallelism,
    check_setup,
    find_adapter,
    make_method,
    make_mode,
    make_model_files,
    make_model_loader,
    make_policy,
    open_reference,
    open_source,
)
from mmsp.commands.assembly.plans import (
    local_profile,
    make_batcher,
    make_feeder,
    make_planner,
    measure,
    typical_samples,
    with_fitting_engine,
)

__all__ = [
    "check_experts",
    "check_installed",
    "check_model_parallelism",
    "check_setup",
    "check_vocabulary",
    "find_adapter",
    "load_rows",
    "local_profile",
    "make_batcher",
    "make_feeder",
    "make_method",
    "make_mode",
    "make_model_files",
    "make_model_loader",
    "make_planner",
    "make_policy",
    "make_preprocessor",
    "make_sampler",
    "measure",
    "open_reference",
    "open_source",
    "settle_thinking",
    "typical_samples",
    "with_fitting_engine",
]
