"""Gaussians and cameras as the tensors and plain values of a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.training.parameters import Parameters

_METHOD_KEYS = ("name", "filter_3d", "filter_2d", "sort_per_pixel", "evaluate_3d", "culling")


def pack_parameters(parameters: Parameters) -> dict[str, Any]:
    return {
        "values": parameters.values,
        "moments": parameters.moments,
        "statistics": parameters.statistics,
        "rates": parameters.rates,
    }


def unpack_parameters(packed: dict[str, Any]) -> Parameters:
    return Parameters(packed["values"], packed["moments"], packed["statistics"], packed["rates"])


def pack_method(method: Method) -> dict[str, Any]:
    return {key: getattr(method, key) for key in _METHOD_KEYS}


def scene_from_state(state: dict[str, Any]) -> Gaussians:
    """The Gaussians in a `Fitter.state_dict()`."""
    return unpack_parameters(state["parameters"]).scene(Method(**state["method"]))


def pack_cameras(cameras: Sequence[Camera]) -> dict[str, Tensor]:
    return {
        "viewmats": torch.stack([camera.viewmat for camera in cameras]),
        "Ks": torch.stack([camera.K for camera in cameras]),
        "sizes": torch.tensor([(camera.width, camera.height) for camera in cameras]),
    }


def unpack_cameras(packed: dict[str, Tensor]) -> list[Camera]:
    rows = zip(packed["viewmats"], packed["Ks"], packed["sizes"].tolist(), strict=True)
    return [Camera(viewmat, K, width, height) for viewmat, K, (width, height) in rows]
