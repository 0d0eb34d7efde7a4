"""Reading PlayCanvas's SOG, versions 1 to 3: a meta.json and images, with a texel a Gaussian."""

from __future__ import annotations

import io
import math
import warnings
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import expit

from aa_gaussians.formats.comments import FLAT_MARKER, MIP_MARKER, described
from aa_gaussians.formats.common import (
    Neighbours,
    check_count,
    following_json,
    gaussians_from,
    parse_json,
    read_neighbour,
    rest_count,
    with_largest,
)
from aa_gaussians.gaussians import Gaussians

META = "meta.json"
PALETTE_COLUMNS = 64
_UNIT_OPACITY = 204
"""Version 3 stores this times the square root of the opacity."""
_SPARE_TEXELS = 1 << 22
"""An image may have this many beyond twice its Gaussians: room for the largest usual palette."""
_MODELS = {"antialiased": [MIP_MARKER], "2dgs": [FLAT_MARKER]}


def read_sog(read: Neighbours, name: str = META) -> Gaussians:
    """The scene that the file of that name describes. Its images lie beside it."""
    with following_json(name, "a SOG scene"):
        sog = _Sog(read, name)
        return described(sog.decode(), comments_in(sog.meta))


def comments_in(meta: dict[str, Any]) -> list[str]:
    """What a meta.json or a lod-meta.json says of the scene, as lines of a header."""
    return [*_MODELS.get(meta.get("model", ""), []), *meta.get("comments", [])]


class _Sog:
    def __init__(self, read: Neighbours, name: str) -> None:
        self._read, self._folder = read, name[: name.rfind("/") + 1]
        self.meta: dict[str, Any] = parse_json(read_neighbour(read, name), name)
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
            opacities = (base[:, 3] / _UNIT_OPACITY) ** 2
        sh = self._higher_bands() if "shN" in self.meta else np.empty((self.count, 1, 3))
        sh[:, 0] = colours
        return gaussians_from(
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
        image = self._image("shN", 0, 0)
        rest = image.shape[1] // PALETTE_COLUMNS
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
        return self._image(field, index, self.count).reshape(-1, 4)[: self.count]

    def _image(self, field: str, index: int, least: int) -> np.ndarray:
        """An image as RGBA. Its size is judged before it is decoded."""
        name = self._folder + self.meta[field]["files"][index]
        data = read_neighbour(self._read, name)
        too_large = f"its image {name} is far too large for a count of {self.count:,}"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                image = Image.open(io.BytesIO(data), formats=["WEBP", "PNG"])
            texels = image.width * image.height
            if texels > 2 * self.count + _SPARE_TEXELS:
                raise ValueError(f"{too_large}: {image.width:,} x {image.height:,}")
            if texels < least:
                raise ValueError(
                    f"it claims {self.count:,} Gaussians, but its {field} image holds {texels:,}"
                )
            if (field, index) == ("means", 0):  # the low bytes of positions hardly compress
                check_count(self.count, len(data))
            return np.asarray(image.convert("RGBA"))
        except Image.DecompressionBombError as error:
            raise ValueError(too_large) from error
        except (OSError, EOFError, SyntaxError) as error:
            raise ValueError(f"its image {name} is truncated or damaged") from error
