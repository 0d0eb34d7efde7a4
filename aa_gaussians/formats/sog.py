"""PlayCanvas's SOG, versions 1 to 3: a meta.json and lossless WebP images, a texel a Gaussian."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import expit

from aa_gaussians.formats.common import (
    check_count,
    gaussians_from,
    method_from_comments,
    rest_count,
    with_largest,
)
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method

_PALETTE_COLUMNS = 64
_UNIT_OPACITY = 204
"""Version 3 stores this times the square root of the opacity."""


def read_sog(read: Callable[[str], bytes], meta_name: str = "meta.json") -> Gaussians:
    """The scene whose files `read` gives by name."""
    try:
        return _Sog(read, meta_name).decode()
    except (KeyError, IndexError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"its {meta_name} does not describe a SOG scene ({error!r})") from error


class _Sog:
    def __init__(self, read: Callable[[str], bytes], meta_name: str) -> None:
        self._read = read
        text = self._bytes(meta_name)
        try:
            self.meta: dict[str, Any] = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its {meta_name} is truncated or not JSON ({error})") from error
        self.version = self.meta.get("version", 1)
        if self.version not in (1, 2, 3):
            raise ValueError(f"it is SOG version {self.version!r}; 1 to 3 are supported")
        self.count = check_count(
            self.meta["means"]["shape"][0] if self.version == 1 else self.meta["count"]
        )

    def decode(self) -> Gaussians:
        steps = self._texels("means", 0)[:, :3] + 256.0 * self._texels("means", 1)[:, :3]
        logged = self._between("means", steps / 65535)
        base = self._texels("sh0")
        if self.version == 1:
            values = self._values("sh0", base)
            colours, opacities = values[:, :3], expit(values[:, 3])
        else:
            colours, opacities = self._values("sh0", base[:, :3]), base[:, 3] / 255
        if self.version == 3:
            opacities = np.minimum(base[:, 3] / _UNIT_OPACITY, 1) ** 2
        sh = self._higher_bands() if "shN" in self.meta else np.empty((self.count, 1, 3))
        sh[:, 0] = colours
        method = method_from_comments(self.meta.get("comments", []))
        if method is None and self.meta.get("model") == "antialiased":
            method = Method("mip")
        return gaussians_from(
            method,
            means=np.sign(logged) * np.expm1(np.abs(logged)),
            quats=self._quats(),
            scales=np.exp(self._values("scales", self._texels("scales")[:, :3])),
            opacities=opacities,
            sh=sh,
        )

    def _quats(self) -> np.ndarray:
        texels = self._texels("quats").astype(np.float32)
        if self.version == 3:  # the exponential map, in the unit ball
            point = (texels[:, :3] - 128) / 127
            radius = np.linalg.norm(point, axis=1, keepdims=True)
            half_turn = math.pi / 2
            return np.hstack([np.cos(half_turn * radius), point * half_turn * np.sinc(radius / 2)])
        if (texels[:, 3] < 252).any():
            raise ValueError("its rotations are damaged, as by a lossy image conversion")
        return with_largest((texels[:, :3] / 255 - 0.5) * math.sqrt(2), texels[:, 3] - 252)

    def _higher_bands(self) -> np.ndarray:
        """SH [N, K, 3] looked up in the palette, with the constant band left to fill."""
        image = self._image("shN", 0)
        rest = image.shape[1] // _PALETTE_COLUMNS
        if rest == 0 or rest != rest_count(math.isqrt(rest + 1) - 1):
            raise ValueError(
                f"its SH palette is {image.shape[1]} texels wide, which fits no degree"
            )
        palette = self._values("shN", image[..., :3]).reshape(-1, rest, 3)
        digits = self._texels("shN", 1).astype(np.int32)
        labels = digits[:, 0] | digits[:, 1] << 8 | (digits[:, 2] << 16 if self.version == 3 else 0)
        if labels.max(initial=0) >= len(palette):
            raise ValueError("its SH labels point past the end of the palette")
        return np.pad(palette, ((0, 0), (1, 0), (0, 0))).take(labels, axis=0)

    def _values(self, field: str, codes: np.ndarray) -> np.ndarray:
        if self.version == 1:
            return self._between(field, codes / 255).astype(np.float32)
        return np.array(self.meta[field]["codebook"], np.float32).ravel()[codes]

    def _between(self, field: str, fraction: np.ndarray) -> np.ndarray:
        low, high = (
            np.array(self.meta[field][end], np.float64).ravel() for end in ("mins", "maxs")
        )
        return low + (high - low) * fraction

    def _texels(self, field: str, index: int = 0) -> np.ndarray:
        texels = self._image(field, index).reshape(-1, 4)
        if len(texels) < self.count:
            raise ValueError(
                f"it claims {self.count:,} Gaussians, but its {field} image holds {len(texels):,}"
            )
        return texels[: self.count]

    def _image(self, field: str, index: int) -> np.ndarray:
        name = self.meta[field]["files"][index]
        data = self._bytes(name)
        try:
            return np.asarray(Image.open(io.BytesIO(data), formats=["WEBP", "PNG"]).convert("RGBA"))
        except (OSError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"its image {name} is truncated or damaged") from error

    def _bytes(self, name: str) -> bytes:
        if PureWindowsPath(name).name != name:  # which knows both kinds of slash
            raise ValueError(f"it names a file outside its own folder, {name!r}")
        try:
            return self._read(name)
        except (FileNotFoundError, KeyError) as error:
            raise ValueError(f"it has no {name}, which a SOG scene needs") from error
        except (OSError, EOFError, RuntimeError) as error:
            raise ValueError(f"its {name} cannot be read ({error})") from error
