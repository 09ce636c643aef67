"""Lists the values of `sequence_parallel_mode`. A new mode needs a file here, and its name here and in the key."""

from mmsp.attention.modes.base import Mode
from mmsp.attention.modes.llama3 import Llama3
from mmsp.attention.modes.ring import Ring, ZigzagRing
from mmsp.attention.modes.ring_flash_attn import RingFlashAttn
from mmsp.attention.modes.ulysses import Ulysses, Usp

MODES: dict[str, type[Mode]] = {
    "zigzag-ring": ZigzagRing,
    "ring": Ring,
    "ulysses": Ulysses,
    "usp": Usp,
    "llama3": Llama3,
    "ring-flash-attn": RingFlashAttn,
}
