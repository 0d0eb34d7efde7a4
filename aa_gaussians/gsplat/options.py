"""gsplat's options as ours, and the refusal of those that we do not have."""

from __future__ import annotations

from typing import Any

from aa_gaussians.method import TRAITS, Method

GSPLAT_EPS2D = 0.3
RENDER_MODES = ("RGB", "D", "ED", "RGB+D", "RGB+ED")

_ONLY_WHEN_OFF = (
    *("sparse_grad", "distributed", "covars", "with_ut", "with_eval3d", "return_normals", "rays"),
    *("radial_coeffs", "tangential_coeffs", "thin_prism_coeffs", "ftheta_coeffs", "lidar_coeffs"),
    *("external_distortion_coeffs", "viewmats_rs", "extra_signals", "extra_signals_sh_degree"),
)
_WITHOUT_EFFECT = ("segmented", "renderer_config", "ut_params")
"""These tune gsplat's own kernels, or belong to an option that is refused."""


def refuse_unsupported(**options: Any) -> None:
    """Accepts each of gsplat's further options only at the value that asks for nothing."""
    for name, value in options.items():
        if name in _ONLY_WHEN_OFF:
            harmless = value is None or value is False
        elif name == "global_z_order":
            harmless = bool(value)
        elif name == "rolling_shutter":
            harmless = value is None or getattr(value, "name", None) == "GLOBAL"
        elif name in _WITHOUT_EFFECT:
            harmless = True
        else:
            raise TypeError(f"rasterization() got an unexpected keyword argument {name!r}")
        if not harmless:
            raise NotImplementedError(f"aa_gaussians.gsplat does not support gsplat's {name}")


def require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise NotImplementedError(
            f"aa_gaussians.gsplat does not support {name}={value!r}, only {supported}"
        )


def method_of(rasterize_mode: str, eps2d: float | None, camera_model: str) -> Method:
    require("rasterize_mode", rasterize_mode, (*TRAITS, "antialiased"))
    require("camera_model", camera_model, ("pinhole", "fisheye"))
    if rasterize_mode == "antialiased":
        method = Method("mip", filter_3d=False, filter_2d=GSPLAT_EPS2D if eps2d is None else eps2d)
    else:
        method = Method(rasterize_mode, filter_2d=eps2d)
    if method.traits.screen_variance is None and eps2d not in (None, 0, GSPLAT_EPS2D):
        raise ValueError(f"rasterize_mode={rasterize_mode!r} widens no splat, so it has no eps2d")
    if not method.draws(camera_model):
        able = tuple(name for name in TRAITS if Method(name).draws(camera_model))
        raise NotImplementedError(
            f"aa_gaussians.gsplat supports camera_model={camera_model!r} only with a "
            f"rasterize_mode of {able}"
        )
    return method
