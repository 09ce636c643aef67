"""Describes the speed and memory of a cluster's devices, from a built-in profile or a calibration's file."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from mmsp.errors import UserError

PROFILE_VERSION = 1
_BYTES_PER_UPDATE = 28  # AdamW reads a weight, its gradient and two moments in fp32, and writes three of them.


@dataclass(frozen=True)
class Profile:
    """Holds a device's rates for one rank and one second, as they are achieved inside a training step."""

    name: str
    linear_flops: float
    attention_flops: float
    tower_flops: float
    bytes_in_node: float
    bytes_between_nodes: float
    updates: float  # Parameters through the optimiser.
    layer_seconds: float  # A layer's launches and latencies in one micro-batch.
    memory_bytes: float

    @property
    def memory_bandwidth(self) -> float:
        """Returns the bytes a second that the device's memory moves. The optimiser's update is bound by it."""
        return self.updates * _BYTES_PER_UPDATE


# These are estimates from data sheets and published kernel speeds, in bf16, with one network card a GPU. None is
# measured. The columns are the fields of `Profile`, in order.
PROFILES = {
    "a100": Profile("a100", 200e12, 180e12, 140e12, 120e9, 20e9, 4e10, 2e-3, 80 * 2**30),
    "h20": Profile("h20", 130e12, 105e12, 110e12, 250e9, 40e9, 9.5e10, 2e-3, 95 * 2**30),
    "h800": Profile("h800", 550e12, 340e12, 330e12, 130e9, 40e9, 8e10, 2e-3, 79 * 2**30),
    "h100": Profile("h100", 550e12, 340e12, 330e12, 250e9, 40e9, 8e10, 2e-3, 79 * 2**30),
    "h200": Profile("h200", 570e12, 360e12, 360e12, 250e9, 40e9, 1.1e11, 2e-3, 139 * 2**30),
    "b200": Profile("b200", 1150e12, 700e12, 650e12, 500e9, 40e9, 1.9e11, 2e-3, 178 * 2**30),
    "l40s": Profile("l40s", 150e12, 150e12, 120e12, 15e9, 5e9, 2e10, 2e-3, 44.4 * 2**30),
    "rtx4090": Profile("rtx4090", 140e12, 130e12, 100e12, 12e9, 3e9, 2.5e10, 2e-3, 23.6 * 2**30),
    "cpu": Profile("cpu", 7e10, 6e10, 5e10, 1e9, 1e8, 3e8, 1e-2, 16 * 2**30),
}

# These two are estimates, for offloaded weights.
HOST_BYTES = 20e9  # Bytes a second between a GPU and its host.
HOST_UPDATES = 1e9  # Parameters a second that one rank takes through AdamW on the host.

# Data sheets' dense bf16 TFLOP/s with fp32 sums. The first pattern that a device's name holds counts.
_PEAK_TFLOPS = {
    "H[18]00 PCIe": 756,
    "H[128]00 NVL": 835,
    "G?H[128]00": 989,
    "H20": 148,
    "GB200": 2500,
    "B200": 2250,
    "A[18]00": 312,
    "L40S": 362,
    "RTX 4090": 165,
}

# The first pattern that a device's name holds counts. The L and RTX cards have no fast links to each other.
_PROFILE_NAMES = {
    "G?B[23]00": "b200",
    "G?H200": "h200",
    "H100": "h100",
    "H800": "h800",
    "H20": "h20",
    "A[18]00": "a100",
    "L(40S?|20|4)": "l40s",
    "RTX": "rtx4090",
}


def nearest_profile(device_name: str, compute_capability: int) -> str:
    """Returns the name of the built-in profile that is most like a GPU, by its name or else by its generation."""
    for pattern, name in _PROFILE_NAMES.items():
        if re.search(rf"\b{pattern}\b", device_name):
            return name
    if compute_capability >= 10:
        return "b200"
    return "h100" if compute_capability == 9 else "a100"


def peak_flops(device_name: str) -> float | None:
    """Returns the dense bf16 FLOP/s on the device's data sheet, or None for an unknown device."""
    for pattern, teraflops in _PEAK_TFLOPS.items():
        if re.search(rf"\b{pattern}\b", device_name):
            return teraflops * 1e12
    return None


def read_profile(name: str) -> Profile:
    """Returns the built-in profile called `name`, or else reads the calibration's file at that path."""
    if name in PROFILES:
        return PROFILES[name]
    try:
        values = json.loads(Path(name).read_bytes())
        if values.pop("version") != PROFILE_VERSION:
            raise ValueError("it has another format version")
        profile = Profile(**values)
        if not all(value > 0 for key, value in values.items() if key != "name"):
            raise ValueError("its numbers must be positive")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        names = ", ".join(PROFILES)
        raise UserError(f"cost_profile {name} is neither one of {names} nor a calibration's file: {error}.") from None
    return profile


def write_profile(profile: Profile, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": PROFILE_VERSION} | asdict(profile), indent=1))
