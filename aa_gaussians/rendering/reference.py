"""The methods in dense float64 torch: every Gaussian at every pixel, nothing culled.

This is the oracle for the kernels, and its autograd for their gradients. It is never a back end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import SH_C0, Gaussians, rotations
from aa_gaussians.method import Method, MethodName
from aa_gaussians.rendering.passes import Image

MIN_ALPHA, MAX_ALPHA, MIN_TRANSMITTANCE = 1 / 255, 0.99, 1e-4
JACOBIAN_MARGIN = 0.15
_PAIRS_AT_ONCE = 1 << 20

Fragments = tuple[Tensor, Tensor, Tensor]
"""Alpha, depth and the key to sort by, each [pixels, N] or [N]."""

Policy = Callable[["View", Tensor], Fragments]
POLICIES: dict[str, Policy] = {}


def policy(function: Policy) -> Policy:
    """Marks the reference of the kernels that have its name. It is given rays, [pixels, 3]."""
    POLICIES[function.__name__] = function
    return function


def render(
    scene: Gaussians,
    camera: Camera,
    method: MethodName | Method = "mip",
    background: Sequence[float] = (0.0, 0.0, 0.0),
) -> Image:
    view = View(scene, camera, Method.of(method))
    colour, alpha, depth = _draw(view, view.colours).split([3, 1, 1], dim=-1)
    rgb = colour + (1 - alpha) * colour.new_tensor(background)
    return Image(rgb, alpha[..., 0], (depth / alpha.clamp_min(1e-30))[..., 0])


def render_features(
    scene: Gaussians, camera: Camera, features: Tensor, method: MethodName | Method = "mip"
) -> Tensor:
    return _draw(View(scene, camera, Method.of(method)), features.double())[..., :-2]


def _draw(view: View, channels: Tensor) -> Tensor:
    """[H, W, C + 2]: the blended channels, then the sums of the weights and of weight x depth."""
    camera = view.camera
    evaluate = POLICIES[view.method.policy(camera.projection)]
    batches = camera.rays().flatten(0, 1).split(max(_PAIRS_AT_ONCE // max(len(channels), 1), 1))
    pixels = torch.cat([_blend(evaluate(view, batch), channels) for batch in batches])
    return pixels.unflatten(0, (camera.height, camera.width))


def _blend(fragments: Fragments, channels: Tensor) -> Tensor:
    alpha, depth, key = torch.broadcast_tensors(*fragments)
    order = key.argsort(dim=1, stable=True)
    alpha = torch.where(alpha >= MIN_ALPHA, alpha.clamp_max(MAX_ALPHA), 0).gather(1, order)
    behind = (1 - alpha).cumprod(dim=1)
    weights = torch.where(behind >= MIN_TRANSMITTANCE, alpha * behind / (1 - alpha), 0)
    weights = torch.zeros_like(weights).scatter(1, order, weights)
    sums = [weights.sum(1, keepdim=True), (weights * depth).sum(1, keepdim=True)]
    return torch.cat([weights @ channels, *sums], dim=1)


def sh_basis(directions: Tensor) -> Tensor:
    """The sixteen real harmonics of 3DGS at unit directions, [N, 16]."""
    x, y, z = directions.unbind(-1)
    terms = [
        (1 / 4, torch.ones_like(x)),
        *((3 / 4, term) for term in (-y, z, -x)),
        (15 / 4, x * y),
        (15 / 4, -y * z),
        (5 / 16, 3 * z * z - 1),
        (15 / 4, -x * z),
        (15 / 16, x * x - y * y),
        (35 / 32, -y * (3 * x * x - y * y)),
        (105 / 4, x * y * z),
        (21 / 32, -y * (5 * z * z - 1)),
        (7 / 16, z * (5 * z * z - 3)),
        (21 / 32, -x * (5 * z * z - 1)),
        (105 / 16, z * (x * x - y * y)),
        (35 / 32, -x * (x * x - 3 * y * y)),
    ]
    return torch.stack([2 * SH_C0 * math.sqrt(norm) * term for norm, term in terms], dim=-1)


class View:
    """The filtered Gaussians in camera space."""

    def __init__(self, scene: Gaussians, camera: Camera, method: Method) -> None:
        scene = scene.map(Tensor.double)
        camera = replace(camera, viewmat=camera.viewmat.double(), K=camera.K.double())
        self.camera, self.method = camera, method
        linear, rotation = camera.viewmat[:3, :3], rotations(scene.quats)
        self.centres = scene.means @ linear.T + camera.viewmat[:3, 3]
        offsets = scene.means - camera.position
        directions = torch.nn.functional.normalize(offsets, dim=-1)
        basis = sh_basis(directions)[:, : scene.sh.shape[1], None]
        self.colours = ((basis * scene.sh).sum(1) + 0.5).clamp_min(0)

        variance = widened = scene.scales.square()
        self.opacities = scene.opacities
        rates = scene.sampling_rates
        interval = torch.zeros_like(scene.opacities) if rates is None else 1 / rates.detach()
        if method.smooths:
            widened = variance + method.filter_variance * interval[:, None].square()
            self.opacities = self.opacities * (variance / widened).prod(1).sqrt()
        elif method.filter == "adaptive":
            depth = self.centres[:, 2] if camera.projection == "pinhole" else offsets.norm(dim=1)
            interval = torch.maximum(interval, depth / camera.K.diagonal()[:2].max()).detach()
            widened = variance + method.filter_variance * interval[:, None].square()
            own = (directions[:, None] @ rotation)[:, 0].square()

            def area(v: Tensor) -> Tensor:
                return (own * v.roll(1, dims=1) * v.roll(2, dims=1)).sum(1)

            self.opacities = self.opacities * (area(variance) / area(widened)).sqrt()
        self.axes = linear @ rotation * widened.sqrt()[:, None]  # covariance = axes axes^T


class Splats:
    """The Gaussians projected to the screen, for the methods that evaluate them there."""

    def __init__(self, view: View, rays: Tensor) -> None:
        camera = view.camera
        focal, principal = camera.K.diagonal()[:2], camera.K[:2, 2]
        size = focal.new_tensor([camera.width, camera.height])
        in_front = view.centres[:, 2] > camera.near
        self.opacities = view.opacities * in_front
        self.depths = torch.where(in_front, view.centres[:, 2], 1)
        slope = view.centres[:, :2] / self.depths[:, None]
        low, high = (
            (edge * size - principal) / focal for edge in (-JACOBIAN_MARGIN, 1 + JACOBIAN_MARGIN)
        )
        sheared = view.axes[:, :2] - slope.clamp(low, high)[..., None] * view.axes[:, 2:]
        self.axes = sheared * (focal / self.depths[:, None])[..., None]
        self.covariances = self.axes @ self.axes.mT
        self.offsets = (rays[:, None, :2] - slope) * focal  # [pixels, N, 2]


@policy
def mip(view: View, rays: Tensor) -> Fragments:
    """A 2D Gaussian, widened on the screen and perhaps dimmed to keep its integral."""
    splats = Splats(view, rays)
    widened = splats.covariances + view.method.screen_variance * torch.eye(2).to(rays)
    squared = torch.einsum("pni,nij,pnj->pn", splats.offsets, widened.inverse(), splats.offsets)
    alpha = splats.opacities * torch.exp(-0.5 * squared)
    if view.method.traits.compensate:
        alpha = alpha * (splats.covariances.det() / widened.det()).sqrt()
    return alpha, splats.depths, splats.depths


@policy
def analytic(view: View, rays: Tensor) -> Fragments:
    """The 2D Gaussian's integral over a pixel that is turned to its axes."""
    splats = Splats(view, rays)
    variances, vectors = torch.linalg.eigh(splats.covariances)
    along = torch.einsum("pni,nij->pnj", splats.offsets, vectors)
    alpha = splats.opacities * window_integral(along, variances.sqrt()).prod(-1)
    return alpha, splats.depths, splats.depths


@policy
def aaa(view: View, rays: Tensor) -> Fragments:
    """The largest response on each ray."""
    whiten = torch.linalg.inv(view.axes)
    a = torch.einsum("nij,pj->pni", whiten, rays)
    b = (whiten @ view.centres[..., None])[..., 0]
    t = (a * b).sum(-1) / a.square().sum(-1).clamp_min(1e-300)
    response = torch.exp(-0.5 * (t[..., None] * a - b).square().sum(-1))
    camera_outside = b.square().sum(-1) > 2 * torch.log(view.opacities / MIN_ALPHA)
    return view.opacities * response * (camera_outside & (t > view.camera.near)), t, t


@policy
def aaa_wide(view: View, rays: Tensor) -> Fragments:
    """The same formula serves any lens."""
    return aaa(view, rays)


@policy
def aaa_unsorted(view: View, rays: Tensor) -> Fragments:
    alpha, depth, _ = aaa(view, rays)
    return alpha, depth, view.centres[:, 2].clamp_min(0)


@policy
def aaa_flat(view: View, rays: Tensor) -> Fragments:
    """2D splats, which each pixel sorts by the depth that their projection implies there."""
    alpha, depth, _ = mip(view, rays)
    splats = Splats(view, rays)
    slopes = torch.linalg.solve(splats.covariances, splats.axes @ view.axes[:, 2, :, None])[..., 0]
    return alpha, depth, (depth + (splats.offsets * slopes).sum(-1)).clamp_min(0)


def logistic_window(u: Tensor, sigma: Tensor) -> Tensor:
    """The paper's integral of exp(-x^2 / 2 sigma^2) from u - 1/2 to u + 1/2."""
    difference = _logistic((u + 0.5) / sigma) - _logistic((u - 0.5) / sigma)
    return math.sqrt(2 * math.pi) * sigma * difference


def window_integral(u: Tensor, sigma: Tensor) -> Tensor:
    """The same, fading from sigma = 1 to 1.11 into a Gaussian, which is nearer the truth there."""
    widened = sigma.square() + 1 / 12
    gaussian = sigma / widened.sqrt() * torch.exp(-0.5 * u.square() / widened)
    share = ((0.5 / sigma - 0.45) / 0.05).clamp(0, 1)
    return share * logistic_window(u, sigma) + (1 - share) * gaussian


def _logistic(x: Tensor) -> Tensor:
    return torch.sigmoid(1.6 * x + 0.07 * x**3)
