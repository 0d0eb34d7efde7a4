"""What the public functions require of a scene and a camera."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.rendering.passes import needs_gradients


def validate(scene: Gaussians, camera: Camera) -> None:
    if not isinstance(scene, Gaussians):
        raise TypeError(f"scene must be Gaussians, not {type(scene).__name__}")
    if not isinstance(camera, Camera):
        raise TypeError(f"camera must be a Camera, not {type(camera).__name__}")
    scene.validate(viewing=True)
    camera.validate()
    if scene.sh.dtype == torch.float16 and needs_gradients(scene, camera):
        raise TypeError("scene.sh must be float32 where gradients are wanted, not torch.float16")


def validate_features(features: Tensor, scene: Gaussians) -> None:
    if not isinstance(features, Tensor) or features.dtype != torch.float32:
        found = getattr(features, "dtype", type(features).__name__)
        raise TypeError(f"features must be a float32 tensor, not {found}")
    if features.ndim != 2 or len(features) != len(scene) or features.shape[1] == 0:
        raise ValueError(
            f"features must be [{len(scene)}, C], a row of one or more channels for each Gaussian, "
            f"not {list(features.shape)}"
        )
    if features.device != scene.means.device:
        raise ValueError(f"features are on {features.device}, scene.means on {scene.means.device}")


@contextmanager
def refusing_negative(scales: Tensor, name: str = "scene.scales") -> Iterator[None]:
    """Raises, after the frame that is drawn within it, if a finite scale is negative.

    A GPU's answer is asked for before the frame and read after it. The host waits within every
    frame in any case, so by then the answer has come.
    """
    scales = scales.detach()
    least = scales.amin() if scales.numel() else scales.new_zeros(())
    least = least.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(scales.device).record_event() if scales.is_cuda else None
    yield
    if copied is not None:
        copied.synchronize()
    if least.item() >= 0:
        return
    # A Gaussian with a non-finite value is only left out, but its NaN can hide the least.
    if count := int(((scales < 0) & (scales > -math.inf)).sum()):
        raise ValueError(
            f"{count:,} of the {scales.numel():,} values in {name} are negative. Scales are "
            "standard deviations: if these are their logarithms, pass `scales.exp()`"
        )
