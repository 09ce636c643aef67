"""Converts HDR and wide-gamut pictures to what an ordinary screen shows, through a lookup table that Pillow applies.

swscale can build such a table too, but takes several seconds over it each time that a clip is opened.
Transfer functions and primaries go by their numbers in H.273.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

BT709 = 1
_PQ = 16
_HLG = 18
_BT2020 = 9
_DCI_P3 = 11
_DISPLAY_P3 = 12
# These matrices act on linear light.
_P3_TO_BT709 = ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0982))
_BT2020_TO_BT709 = ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188))
_WIDE_GAMUTS = {_BT2020: _BT2020_TO_BT709, _DCI_P3: _P3_TO_BT709, _DISPLAY_P3: _P3_TO_BT709}
_UNSPECIFIED = 2
_GAMMA = 2.4  # An ordinary screen's, by BT.1886.
_WHITE_NITS = 203  # The brightness of white paper in HDR, by BT.2408.
_PEAK_NITS = 1000  # The screen that HLG assumes, and that most PQ is mastered on.
_TABLE_SIDE = 52  # Every fifth of the 256 levels.
# The constants of BT.2100.
_PQ_M1 = 2610 / 16384
_PQ_M2 = 2523 / 32
_PQ_C1 = 3424 / 4096
_PQ_C2 = 2413 / 128
_PQ_C3 = 2392 / 128
_PQ_NITS = 10_000
_HLG_A = 0.17883277
_HLG_B = 0.28466892
_HLG_C = 0.55991073
_HLG_GAMMA = 1.2
_LUMINANCE = (0.2627, 0.6780, 0.0593)


def needs_conversion(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _WIDE_GAMUTS


def to_standard_colours(picture: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """Tone-maps an RGB picture and brings it into the gamut of BT.709 and sRGB, if it needs either."""
    if not needs_conversion(transfer, primaries):
        return picture
    return picture.filter(_table(transfer, primaries))


def over_white(picture: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)


@cache
def _table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    light = _light(np.stack([red, green, blue], axis=-1), transfer)
    if primaries == _UNSPECIFIED:
        primaries = _BT2020  # Only HDR gets here without primaries.
    if primaries in _WIDE_GAMUTS:
        light = light @ np.transpose(_WIDE_GAMUTS[primaries])
    if transfer in (_PQ, _HLG):
        light = _roll_off(light.clip(0) * _WHITE_NITS) / _WHITE_NITS
    signal = light.clip(0, 1) ** (1 / _GAMMA)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, signal.astype(np.float32))


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Returns the linear light, with white paper at 1, that a screen gives for signals [..., 3] from 0 to 1."""
    if transfer == _PQ:
        return _pq_to_nits(signal) / _WHITE_NITS
    if transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
        luminance = (scene @ _LUMINANCE)[..., None]
        return scene * luminance ** (_HLG_GAMMA - 1) * _PEAK_NITS / _WHITE_NITS
    return signal**_GAMMA


def _roll_off(nits: np.ndarray) -> np.ndarray:
    """Applies the curve of BT.2390. It keeps shadows and midtones, and bends highlights so that the peak is white."""
    peak = _nits_to_pq(np.array(_PEAK_NITS))
    white = _nits_to_pq(np.array(_WHITE_NITS))
    knee = 1.5 * white - 0.5 * peak
    signal = _nits_to_pq(nits)
    headroom = ((peak - signal) / (peak - knee)).clip(0, 1)
    bent = white - (white - knee) * headroom**3
    return _pq_to_nits(np.where(signal < knee, signal, bent))


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / _PQ_M2)
    return _PQ_NITS * ((root - _PQ_C1).clip(0) / (_PQ_C2 - _PQ_C3 * root)) ** (1 / _PQ_M1)


def _nits_to_pq(nits: np.ndarray) -> np.ndarray:
    power = (nits / _PQ_NITS) ** _PQ_M1
    return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2
