"""HDR and wide-gamut video frames as sRGB (ITU-R BT.2100 and BT.2408).

Every frame gets the same curve, so that a surface has one colour in all of them.
"""

from __future__ import annotations

from functools import cache

import cv2
import numpy as np

# The codes of ITU-T H.273.
PQ, HLG = 16, 18
_BT2020, _DISPLAY_P3 = 9, 12

_TO_SRGB_PRIMARIES = {
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_BT2020_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]], np.float32)
_PAPER_WHITE, _HLG_PEAK, _PQ_PEAK = 203.0, 1000.0, 10000.0  # nits
_KNEE = 0.5
"""Light up to this share of paper white is kept, and all that is brighter shares what is left."""
_CODES = np.linspace(0, 1, 1 << 16)


def needs_conversion(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or primaries in _TO_SRGB_PRIMARIES


def to_srgb(codes: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """uint16 RGB as the video codes it, [H, W, 3], to uint8."""
    light, is_hdr = _light_of_codes(transfer)[codes], transfer in (PQ, HLG)
    if transfer == HLG:  # which codes the scene's light, and leaves a gamma of 1.2 to the display
        gain = cv2.pow(cv2.transform(light, _BT2020_LUMINANCE), 0.2) * (_HLG_PEAK / _PAPER_WHITE)
        light *= gain[..., None]
    if matrix := _TO_SRGB_PRIMARIES.get(primaries):
        light = cv2.transform(light, np.array(matrix, np.float32))
    if is_hdr:
        over = np.maximum(light - _KNEE, 0)
        light -= over * over / (over + 1 - _KNEE)
    return _srgb_of_light()[(light.clip(0, 1) * (len(_CODES) - 1) + 0.5).astype(np.uint16)]


@cache
def _light_of_codes(transfer: int) -> np.ndarray:
    if transfer == PQ:
        root = _CODES ** (32 / 2523)
        ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
        light = ratio ** (8192 / 1305) * _PQ_PEAK / _PAPER_WHITE
    elif transfer == HLG:
        bright = (np.exp((_CODES - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(_CODES <= 0.5, _CODES**2 / 3, bright)
    else:
        light = np.where(_CODES <= 0.04045, _CODES / 12.92, ((_CODES + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb_of_light() -> np.ndarray:
    return np.rint(255 * np.interp(_CODES, _light_of_codes(0), _CODES)).astype(np.uint8)
