"""The lines of text in which every format records a scene's method, up, background and origin."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from aa_gaussians.gaussians import Gaussians, Triple
from aa_gaussians.method import Method

OURS = "aa-gaussians "
"""Starts each of our own lines, which go on with a field's name and its value."""

MIP_MARKER, FLAT_MARKER = "SplatRenderMode: mip", "SplatRenderMode: 2dgs"
_PLAIN_MARKER = "SplatRenderMode: default"
# Brush and splat-transform read the first of each; Postshot has written the other two.
_ANTIALIASED = (MIP_MARKER, "antialiased 1", "postshot.anti_aliasing=1")
_PLAIN = (_PLAIN_MARKER, "antialiased 0", "postshot.anti_aliasing=0")
# 2DGS widens a small splat without dimming it, so classic is the nearest of our methods.
_MARKED = {line.lower(): "mip" for line in _ANTIALIASED} | {
    line.lower(): "classic" for line in (*_PLAIN, FLAT_MARKER)
}
_THICKNESS = 1e-3
"""Of a flat Gaussian, as a fraction of its width. With none, it would have no inverse."""

_TRIPLES = ("up", "background", "origin")
_VERTICAL = "vertical axis:"
_AXES = {"x": (1.0, 0.0, 0.0), "y": (0.0, -1.0, 0.0), "z": (0.0, 0.0, 1.0)}
"""The letters as nerfstudio and Brush write them. Brush's y is COLMAP's, which points down."""


def is_antialiased(method: Method | None) -> bool:
    """Whether other viewers come closest with their opacity-compensating 2D filter on."""
    return method is not None and method.traits.antialiased


def comments_of(scene: Gaussians) -> list[str]:
    """The markers that other programs read, then our exact lines."""
    lines: list[str] = []
    if scene.method is not None:
        lines += _ANTIALIASED if is_antialiased(scene.method) else [_PLAIN_MARKER]
        if not scene.method_guessed:
            lines.append(f"{OURS}method {json.dumps(asdict(scene.method))}")
    triples = {name: _triple(name, getattr(scene, name)) for name in _TRIPLES}
    if up := triples["up"]:
        lines += ["Vertical Axis: z"] if up[2] > 0.99 else []
        # Brush turns a scene from -y to this vector, not from it to -y, hence the signs.
        lines.append(f"Vertical axis: {0 - up[0]:.6f} {up[1]:.6f} {0 - up[2]:.6f}")
    for name, triple in triples.items():
        if triple is not None:
            lines.append(f"{OURS}{name} " + " ".join(map(repr, triple)))
    return lines


def described(scene: Gaussians, comments: Sequence[str]) -> Gaussians:
    """The scene with what the lines say of it. Ours take precedence over other programs'."""
    marked: dict[str, Any] = {}
    for line in (comment.strip().lower() for comment in comments):
        if line in _MARKED:
            marked["method"] = Method(_MARKED[line])
        if line == FLAT_MARKER.lower():
            sides = scene.scales[:, :2]
            marked["scales"] = torch.cat([sides, _THICKNESS * sides.amin(1, keepdim=True)], dim=1)
        if line.startswith(_VERTICAL) and (up := _vertical_axis(line.removeprefix(_VERTICAL))):
            marked["up"] = up
    for name, text in our_fields(comments).items():
        try:
            if name == "method":
                marked[name] = Method(**json.loads(text))
            elif name in _TRIPLES:
                marked[name] = _triple(name, text.split())
        except (TypeError, ValueError) as error:
            raise ValueError(f"its header records an unknown {name} ({error})") from error
    return replace(scene, **marked)


def our_fields(comments: Sequence[str]) -> dict[str, str]:
    """The text of each of our lines, by its field's name."""
    lines = [line.strip().removeprefix(OURS) for line in comments if line.strip().startswith(OURS)]
    return dict(line.partition(" ")[::2] for line in lines)


def _vertical_axis(text: str) -> Triple | None:
    if text.strip() in _AXES:
        return _AXES[text.strip()]
    try:
        x, y, z = map(float, re.findall(r"[^\s,\[\]]+", text))
        return _triple("up", (x, y, -z))  # Brush negates z in the direction that it estimates
    except ValueError:
        return None


def _triple(name: str, values: Sequence[Any] | None) -> Triple | None:
    if values is None:
        return None
    numbers = [float(value) for value in values]
    length = math.hypot(*numbers)
    if len(numbers) != 3 or not math.isfinite(length) or (name == "up" and length == 0):
        wanted = "a direction" if name == "up" else "three finite numbers"
        raise ValueError(f"{name} must be {wanted}, not {numbers}")
    if name == "up" and not math.isclose(length, 1, abs_tol=1e-12):
        numbers = [number / length for number in numbers]
    return numbers[0], numbers[1], numbers[2]
