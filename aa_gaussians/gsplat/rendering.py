"""`rasterization`, with gsplat's arguments and results."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from aa_gaussians.camera import NEAR, Camera, Projection
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.gsplat.info import gather
from aa_gaussians.gsplat.options import RENDER_MODES, method_of, refuse_unsupported, require
from aa_gaussians.gsplat.projection import Projected, project
from aa_gaussians.method import Method
from aa_gaussians.native import sampling_rates as native_rates
from aa_gaussians.rendering.checks import validate_features
from aa_gaussians.rendering.passes import rasterize
from aa_gaussians.rendering.reference import sh_basis

_FAR = 1e10
_NEAREST = 1e-10  # stands in for a near plane of 0


def rasterization(
    means: Tensor,  # [..., N, 3]
    quats: Tensor,  # [..., N, 4]
    scales: Tensor,  # [..., N, 3]
    opacities: Tensor,  # [..., N]
    colors: Tensor | None,  # [..., (C,) N, D], or with sh_degree [..., (C,) N, K, D]
    viewmats: Tensor,  # [..., C, 4, 4]
    Ks: Tensor,  # [..., C, 3, 3]
    width: int,
    height: int,
    near_plane: float = NEAR,
    far_plane: float = _FAR,
    radius_clip: float = 0.0,
    eps2d: float | None = None,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int | None = None,
    backgrounds: Tensor | None = None,  # [..., C, D]
    render_mode: Literal["RGB", "D", "ED", "RGB+D", "RGB+ED"] = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: str = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: Literal["pinhole", "fisheye"] = "pinhole",
    *,
    sampling_rates: Tensor | None = None,  # [..., N]
    **further: Any,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Colours [..., C, H, W, X], alphas [..., C, H, W, 1] and `info`, as gsplat returns them.

    `rasterize_mode` is gsplat's "classic" or "antialiased", or "mip", "analytic" or "aaa". Those
    three take `sampling_rates` for their 3D filters. `eps2d` defaults to the mode's own value.
    `tile_size` and `channel_chunk` only tune gsplat's kernels, and are ignored. What is not
    supported raises NotImplementedError, with its name.
    """
    refuse_unsupported(sparse_grad=sparse_grad, distributed=distributed, **further)
    require("render_mode", render_mode, RENDER_MODES)
    require("sh_degree", sh_degree, (None, 0, 1, 2, 3))
    method = method_of(rasterize_mode, eps2d, camera_model)
    batch, count = means.shape[:-2], means.shape[-2] if means.ndim > 1 else 0
    shape = (*batch, viewmats.shape[-3] if viewmats.ndim > 2 else 1)
    _check_shapes(batch, means=(means, count, 3), quats=(quats, count, 4))
    _check_shapes(batch, scales=(scales, count, 3), opacities=(opacities, count))
    _check_shapes(shape, viewmats=(viewmats, 4, 4), Ks=(Ks, 3, 3))
    if sampling_rates is not None:
        _check_shapes(batch, sampling_rates=(sampling_rates, count))
    if 0 in shape:
        raise ValueError(f"viewmats holds no camera: it is {list(viewmats.shape)}")

    cameras = _cameras(viewmats, Ks, width, height, near_plane, camera_model)
    coloured = render_mode.startswith("RGB")
    paints = _of_each_view(colors, shape, count, sh_degree) if coloured else [None] * len(cameras)
    blank = means.new_zeros(count, 1, 3)
    scenes = []
    for *place, _ in itertools.product(*map(range, shape)):
        at = tuple(place)
        rates = None if sampling_rates is None else sampling_rates[at].detach()
        scenes.append(Gaussians(means[at], quats[at], scales[at], opacities[at], blank, rates))
    scenes[0].validate()
    views = [
        project(scene, camera, method, far_plane, radius_clip)
        for scene, camera in zip(scenes, cameras, strict=True)
    ]
    info, screens = gather(views, shape, (width, height), packed, absgrad)

    drawn = []
    for scene, camera, paint, view, screen in zip(
        scenes, cameras, paints, views, screens, strict=True
    ):
        if far_plane < _FAR or radius_clip > 0:
            scene = replace(scene, opacities=scene.opacities.where(~view.clipped, 0))
        drawn.append(_draw(scene, camera, method, paint, view, screen, render_mode))
    pixels, alphas = (torch.stack(parts).unflatten(0, shape) for parts in zip(*drawn, strict=True))
    if backgrounds is not None and coloured:
        pixels = pixels + (1 - alphas) * _backdrop(backgrounds, pixels, render_mode != "RGB")
    return pixels, alphas, info


def sampling_rates(
    means: Tensor, viewmats: Tensor, Ks: Tensor, width: int, height: int, near_plane: float = NEAR
) -> Tensor:
    """[N]: the most pixels per unit length at which any of the training cameras sees each mean."""
    cameras = _cameras(viewmats.detach(), Ks.detach(), width, height, near_plane, "pinhole")
    table = native_rates.camera_table(cameras)
    return native_rates.sampling_rates(means.detach(), table, cameras[0].near)[0]


def _check_shapes(leading: tuple[int, ...], **expected: tuple[Any, ...]) -> None:
    for name, (tensor, *sizes) in expected.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if list(tensor.shape) != [*leading, *sizes]:
            raise ValueError(f"{name} must be {[*leading, *sizes]}, not {list(tensor.shape)}")


def _cameras(
    viewmats: Tensor, Ks: Tensor, width: int, height: int, near: float, projection: Projection
) -> list[Camera]:
    # gsplat reads the focal lengths and the principal point, whatever else K holds.
    read = torch.tensor([[1, 0, 1], [0, 1, 1], [0, 0, 0]], dtype=torch.bool)
    pairs = zip(viewmats.cpu().reshape(-1, 4, 4), Ks.cpu().reshape(-1, 3, 3), strict=True)
    cameras = [
        Camera(viewmat, K.where(read, torch.eye(3)), width, height, projection, near or _NEAREST)
        for viewmat, K in pairs
    ]
    for camera in cameras:
        camera.validate()
    return cameras


def _of_each_view(
    colors: Tensor | None, shape: tuple[int, ...], count: int, sh_degree: int | None
) -> list[Any]:
    """Each view's colours, [N, D], or the SH coefficients in use, [N, (sh_degree + 1)^2, D]."""
    if not isinstance(colors, Tensor):
        raise TypeError(f"colors must be a tensor, not {type(colors).__name__}")
    row = 1 if sh_degree is None else 2
    leading = tuple(colors.shape[:-row])
    if leading not in ((count,), (*shape[:-1], count), (*shape, count)):
        wanted = "D]" if sh_degree is None else "K, D] with sh_degree"
        raise ValueError(f"colors must be [..., (C,) {count}, {wanted}, not {list(colors.shape)}")
    if sh_degree is not None:
        used = (sh_degree + 1) ** 2
        if colors.shape[-2] < used:
            raise ValueError(f"sh_degree={sh_degree} needs {used} coefficients in colors")
        colors = colors if colors.shape[-2] == used else colors[..., :used, :]
    places = itertools.product(*map(range, shape))
    return [colors[place[: len(leading) - 1]] for place in places]


def _draw(
    scene: Gaussians,
    camera: Camera,
    method: Method,
    colours: Tensor | None,
    view: Projected,
    screen: Tensor | None,
    render_mode: str,
) -> tuple[Tensor, Tensor]:
    """One view's channels [H, W, X], over zeros, and its alpha [H, W, 1]."""
    is_sh = colours is not None and colours.ndim == 3 and colours.shape[2] == 3
    features = []
    if colours is not None and is_sh:
        scene = replace(scene, sh=colours)
        scene.validate()
    elif colours is not None:
        features.append(colours if colours.ndim == 2 else _shaded(colours, scene, camera))
        validate_features(features[0], scene)
    # gsplat's depth is along the axis, but the kernels' is along the ray for a fisheye.
    own_depth = camera.projection == "pinhole"
    if render_mode != "RGB" and not own_depth:
        features.append(view.depths[:, None])
    joined = torch.cat(features, dim=1) if len(features) > 1 else next(iter(features), None)
    image, blended = rasterize(scene, camera, method, features=joined, screen=screen)

    alpha = image.alpha[..., None]
    parts = [image.rgb] * is_sh + ([] if blended is None else [blended])
    if render_mode != "RGB" and own_depth:
        parts.append(image.depth[..., None] * (1 if render_mode.endswith("ED") else alpha))
    elif render_mode.endswith("ED"):
        parts[-1:] = parts[-1][..., :-1], parts[-1][..., -1:] / alpha.clamp_min(1e-10)
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1), alpha


def _shaded(sh: Tensor, scene: Gaussians, camera: Camera) -> Tensor:
    """The kernels evaluate harmonics of three channels only."""
    directions = normalize(scene.means - camera.position.to(scene.means), dim=-1)
    return ((sh_basis(directions)[:, : sh.shape[1], None] * sh).sum(1) + 0.5).clamp_min(0)


def _backdrop(backgrounds: Tensor, pixels: Tensor, has_depth: bool) -> Tensor:
    shape, channels = pixels.shape[:-3], pixels.shape[-1] - has_depth
    if backgrounds.shape != (channels,):  # which later versions of gsplat take when packed
        _check_shapes(shape, backgrounds=(backgrounds, channels))
    return torch.nn.functional.pad(backgrounds, (0, int(has_depth)))[..., None, None, :]
