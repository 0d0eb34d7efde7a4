"""The methods in dense float64 torch: every Gaussian at every pixel, nothing culled.

This is the oracle for the kernels, and its autograd for their gradients. It is never a back end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from aa_gaussians.camera import NEAR, Camera
from aa_gaussians.gaussians import SH_C0, Gaussians, rotations
from aa_gaussians.method import ADAPTIVE_VARIANCE, SMOOTHING_VARIANCE, Method, MethodName
from aa_gaussians.rendering.render import Image

MIN_ALPHA, MAX_ALPHA, MIN_TRANSMITTANCE = 1 / 255, 0.99, 1e-4
JACOBIAN_MARGIN = 0.15
_PAIRS_AT_ONCE = 1 << 20

Fragments = tuple[Tensor, Tensor, Tensor]
"""Alpha, depth and the key to sort by, each [pixels, N] or [N]."""


def render(
    scene: Gaussians,
    camera: Camera,
    method: MethodName | Method = "mip",
    background: Sequence[float] = (0.0, 0.0, 0.0),
) -> Image:
    method = Method.of(method)
    camera = Camera(
        camera.viewmat.double(), camera.K.double(), camera.width, camera.height, camera.projection
    )
    view = _View(scene.map(Tensor.double), camera, method)
    rays = camera.rays().flatten(0, 1)
    evaluate = view.along_rays if method.name == "aaa" and method.evaluate_3d else view.splatted
    batches = rays.split(max(_PAIRS_AT_ONCE // max(len(scene), 1), 1))
    pixels = torch.cat([_blend(evaluate(batch), view.colours) for batch in batches])
    colour, alpha, depth = pixels.view(camera.height, camera.width, 5).split([3, 1, 1], dim=-1)
    rgb = colour + (1 - alpha) * colour.new_tensor(background)
    return Image(rgb, alpha[..., 0], (depth / alpha.clamp_min(1e-30))[..., 0])


def _blend(fragments: Fragments, colours: Tensor) -> Tensor:
    alpha, depth, key = torch.broadcast_tensors(*fragments)
    order = key.argsort(dim=1, stable=True)
    alpha = torch.where(alpha >= MIN_ALPHA, alpha.clamp_max(MAX_ALPHA), 0).gather(1, order)
    behind = (1 - alpha).cumprod(dim=1)
    weights = torch.where(behind >= MIN_TRANSMITTANCE, alpha * behind / (1 - alpha), 0)
    weights = torch.zeros_like(weights).scatter(1, order, weights)
    sums = [weights.sum(1, keepdim=True), (weights * depth).sum(1, keepdim=True)]
    return torch.cat([weights @ colours, *sums], dim=1)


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


class _View:
    """The filtered Gaussians in camera space."""

    def __init__(self, scene: Gaussians, camera: Camera, method: Method) -> None:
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
            widened = variance + SMOOTHING_VARIANCE * interval[:, None].square()
            self.opacities = self.opacities * (variance / widened).prod(1).sqrt()
        elif method.name == "aaa" and method.filter_3d:
            depth = self.centres[:, 2] if camera.projection == "pinhole" else offsets.norm(dim=1)
            interval = torch.maximum(interval, depth / camera.K.diagonal()[:2].max()).detach()
            widened = variance + ADAPTIVE_VARIANCE * interval[:, None].square()
            own = (directions[:, None] @ rotation)[:, 0].square()

            def area(v: Tensor) -> Tensor:
                return (own * v.roll(1, dims=1) * v.roll(2, dims=1)).sum(1)

            self.opacities = self.opacities * (area(variance) / area(widened)).sqrt()
        self.axes = linear @ rotation * widened.sqrt()[:, None]  # covariance = axes axes^T

    def splatted(self, rays: Tensor) -> Fragments:
        """Classic, Mip and Analytic, and AAA without its 3D evaluation."""
        camera, method = self.camera, self.method
        focal, principal = camera.K.diagonal()[:2], camera.K[:2, 2]
        size = focal.new_tensor([camera.width, camera.height])
        in_front = self.centres[:, 2] > NEAR
        z = torch.where(in_front, self.centres[:, 2], 1)
        slope = self.centres[:, :2] / z[:, None]
        low, high = (
            (edge * size - principal) / focal for edge in (-JACOBIAN_MARGIN, 1 + JACOBIAN_MARGIN)
        )
        sheared = self.axes[:, :2] - slope.clamp(low, high)[..., None] * self.axes[:, 2:]
        projected = sheared * (focal / z[:, None])[..., None]
        covariance = projected @ projected.mT
        d = (rays[:, None, :2] - slope) * focal  # [pixels, N, 2]

        key = z
        if method.name == "analytic":
            variances, vectors = torch.linalg.eigh(covariance)
            u, sigma = torch.einsum("pni,nij->pnj", d, vectors), variances.sqrt()
            response = window_integral(u, sigma).prod(-1)
        else:
            widened = covariance + method.screen_variance * torch.eye(2).to(covariance)
            pull = torch.einsum("pni,nij->pnj", d, torch.linalg.inv(widened))
            response = torch.exp(-0.5 * (pull * d).sum(-1))
            if method.name == "mip":
                response = response * (covariance.det() / widened.det()).sqrt()
            if method.name == "aaa" and method.sort_per_pixel:
                key = (
                    z + (pull * (projected @ self.axes[:, 2, :, None])[..., 0]).sum(-1)
                ).clamp_min(NEAR)
        return self.opacities * in_front * response, z, key

    def along_rays(self, rays: Tensor) -> Fragments:
        """AAA: the largest response on each ray."""
        whiten = torch.linalg.inv(self.axes)
        a = torch.einsum("nij,pj->pni", whiten, rays)
        b = (whiten @ self.centres[..., None])[..., 0]
        t = (a * b).sum(-1) / a.square().sum(-1).clamp_min(1e-300)
        response = torch.exp(-0.5 * (t[..., None] * a - b).square().sum(-1))
        camera_outside = b.square().sum(-1) > 2 * torch.log(self.opacities / MIN_ALPHA)
        alpha = self.opacities * response * (camera_outside & (t > NEAR))
        return alpha, t, t if self.method.sort_per_pixel else self.centres[:, 2].clamp_min(NEAR)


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
