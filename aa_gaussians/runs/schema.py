"""What a checkpoint holds, and how the earlier formats become the present one.

These keys are a promise to everyone who has stored a run. Code may be renamed, and they may not.
To store something new, add an optional key. To change a key's meaning, raise the version and
extend `upgraded`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from aa_gaussians.protocol import OURS, PUBLISHED, Protocol
from aa_gaussians.runs.errors import CheckpointError

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Maybe:
    """A key that may be absent or None."""

    schema: Any


# Scales are logarithms and opacities logits.
_GAUSSIANS = {"means": Tensor, "quats": Tensor, "scales": Tensor, "opacities": Tensor, "sh": Tensor}
_ROW_PER_PHOTO = {"table": Tensor, "moments": Tensor, "visits": Tensor}

SCHEMA: dict[str, Any] = {
    "format_version": int,
    "fitter": {
        "parameters": {
            "values": _GAUSSIANS,
            "moments": _GAUSSIANS,  # int32: Adam's two moments, 16 bits each
            "statistics": Tensor,  # [N, 3]: what densification has summed
            "rates": Tensor,  # [2, N]: the highest and the lowest sampling rate
        },
        "method": {
            "name": str,
            "filter_3d": bool,
            "filter_2d": Maybe((float, int)),
            "sort_per_pixel": bool,
            "evaluate_3d": bool,
            "culling": bool,
        },
        "strategy": Maybe(dict),  # what a user's strategy keeps
        "steps_done": int,
        "seed": int,
    },
    # The training views, at the finest level trained on.
    "cameras": {"viewmats": Tensor, "Ks": Tensor, "sizes": Tensor},
    # A dataset's point p lies at scale * (transform @ [p, 1]) in the scene.
    "transform": Tensor,
    "scale": (float, int),
    "background": (tuple, list),
    "poses": Maybe(_ROW_PER_PHOTO),
    "exposures": Maybe(_ROW_PER_PHOTO),  # the bilateral grids
    "settings": dict,  # each flag's value, by its name on the command line
    # Since format 2:
    "protocol": str,  # a key of PROTOCOLS
    "command": Maybe(str),  # the method's name after ns-train
    "capture": Maybe(dict),  # what the capture's reader chose
    "subclass": Maybe(dict),  # a model subclass's own parameters, and their optimizers
    # What the start of the run settled, and each training photo's exposure.
    "outset": Maybe(
        {
            "origin": str,
            "landmarks": Tensor,
            "budget": int,
            "sky_distance": Maybe(float),
            "has_depth": bool,
        }
    ),
    "gains": Maybe({"table": Tensor, "viewmats": Tensor, "distance": float}),
}

PROTOCOLS: dict[str, Protocol] = {
    "ours": OURS,
    "published": PUBLISHED,
    # It differed from the papers in these ways, and its runs keep the scores that they had.
    "published in format 1": replace(
        PUBLISHED, test_photos="parser", near=None, ssim_border="mirror"
    ),
}


def protocol_name(protocol: Protocol) -> str:
    return next(name for name, each in PROTOCOLS.items() if each == protocol)


def upgraded(state: Any, name: str) -> dict[str, Any]:
    """A stored state in the present format, checked. `name` is for the error."""
    version = state.get("format_version") if isinstance(state, dict) else None
    if version is None:
        raise CheckpointError(f"{name} was not written by aa-gaussians")
    if version not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"{name} has format version {version}; this aa-gaussians reads 1 to {FORMAT_VERSION}"
        )
    if version == 1:
        published = state.get("settings", {}).get("--pipeline.as-published")
        state = state | {"protocol": "published in format 1" if published else "ours"}
    if fault := next(_faults(state, SCHEMA), None):
        raise CheckpointError(f"{name} is not a whole checkpoint: {fault}")
    return state


def _faults(value: Any, schema: Any, where: str = "") -> Iterator[str]:
    if isinstance(schema, Maybe):
        if value is not None:
            yield from _faults(value, schema.schema, where)
    elif value is None:
        yield f"{where} is missing"
    elif not isinstance(value, dict if isinstance(schema, dict) else schema):
        yield f"{where} is a {type(value).__name__}"
    elif isinstance(schema, dict):
        for key, inner in schema.items():
            yield from _faults(value.get(key), inner, f"{where}.{key}".lstrip("."))
