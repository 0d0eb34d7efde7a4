"""Cameras for a scene that comes with none.

Many are tried, around the scene and within it. Those are kept that between them show every
Gaussian most often, so an object is seen from outside and a room from inside.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.rendering.render import render

_SAMPLE, _PROBES, _STAND_INS = 10_000, 3_000, 20_000  # Gaussians
_TRIED_WITHIN, _TRIED_AROUND = 2, 1  # for each view that is kept
_FOCAL = 0.9  # of the width
_TRIAL_WIDTH, _WIDTHS = 64, (128, 640)
_PIXELS_PER_SIZE = 1.3
"""How wide a typical Gaussian is in the photos that it was trained on."""
_BEHIND = 1.08  # a Gaussian is hidden if it is this many times deeper than its pixel
_FROM_BELOW, _AGAIN = 0.25, 0.7
"""What a view counts for if it is from under the scene, and each time that it is repeated."""
# Lengths are in radii. Half of the Gaussians lie within one radius of their median.
_WITHIN, _AROUND, _NEAR = (0.2, 1.8), (1.6, 4.5), 0.01
_USUAL_REACH = 1.4  # views from further off count for less, or they would all look over the walls


def centre_and_radius(points: Tensor, share: float = 0.5) -> tuple[Tensor, float]:
    """The median of [N, 3], and the distance from it that holds that share of the points."""
    sample = points[:: max(1, len(points) // _SAMPLE)]
    centre = sample.median(dim=0).values
    return centre, float((sample - centre).norm(dim=1).quantile(share))


def views_of(scene: Gaussians, count: int = 200) -> list[Camera]:
    """Views that between them show the scene as a visitor would see it, at its own resolution."""
    generator = torch.Generator().manual_seed(0)
    plain = Gaussians(scene.means, scene.quats, scene.scales, scene.opacities, scene.sh[:, :1])
    probes = plain[torch.randint(len(scene), (_PROBES,), generator=generator)].to("cpu")
    centre, radius = centre_and_radius(probes.means)
    radius = max(radius, 2 * float(probes.scales.amax(dim=1).median())) or 1.0
    up = torch.tensor(scene.up or (0.0, -1.0, 0.0)).float()
    points = (probes.means - centre) / radius
    floor = (points @ up).quantile(0.1)

    within = _scattered(_TRIED_WITHIN * count, _WITHIN, generator)
    eyes = torch.cat([within, _scattered(_TRIED_AROUND * count, _AROUND, generator)])
    # Gaussians are densest where the photographer looked, so a random one is a good target.
    targets = points[torch.arange(len(eyes)) % _PROBES]
    targets[len(within) :] *= 0.5
    stand_in, views, credits = _stand_in(plain, generator), [], []
    for eye, target in zip(eyes, targets, strict=True):
        steep = normalize(target - eye, dim=0) @ up
        top = up if steep.abs() < 0.99 else torch.eye(3)[up.abs().argmin()]
        pose = [(centre.double() + radius * point.double()).tolist() for point in (eye, target)]
        size = _TRIAL_WIDTH, _TRIAL_WIDTH * 3 // 4
        trial = Camera.look_at(pose[0], pose[1], top.tolist(), _FOCAL * _TRIAL_WIDTH, *size)
        view, credit = _tried(replace(trial, near=_NEAR * radius), stand_in, probes)
        views.append(view)
        # A hollow ball may be an object or a room, so each side of it needs its own views.
        outer = ((eye - points) * points).sum(dim=1) > 0
        credit = torch.cat([credit * outer, credit * ~outer])
        nearness = min(_USUAL_REACH / float(eye.norm()), 1.0) ** 2
        credits.append(credit * nearness * (_FROM_BELOW if eye @ up < floor else 1))
    return [views[index] for index in _covering(torch.stack(credits), count)]


def _scattered(count: int, radii: tuple[float, float], generator: torch.Generator) -> Tensor:
    directions = normalize(torch.randn(count, 3, generator=generator), dim=1)
    return directions * torch.empty(count, 1).uniform_(*radii, generator=generator)


def _stand_in(scene: Gaussians, generator: torch.Generator) -> Gaussians:
    """Few Gaussians that hide as much as all: a draw by area, each widened for those not drawn."""
    scales = scene.scales.cpu()
    areas = scene.opacities.cpu() * scales.square().sum(dim=1)
    chances = torch.ones_like(areas)
    if len(scene) > _STAND_INS:
        # A few huge ones must not use up the draw.
        usual = areas[:: len(scene) // _SAMPLE]
        mean = usual.clamp_max(usual.quantile(0.99)).mean()
        chances = (areas / mean * (_STAND_INS / len(scene))).clamp_max(1)
    rows = (torch.rand(len(scene), generator=generator) < chances).nonzero()[:, 0]
    drawn = scene[rows].to("cpu")
    return replace(drawn, scales=drawn.scales / chances[rows, None].sqrt(), method=Method("mip"))


def _tried(trial: Camera, stand_in: Gaussians, probes: Gaussians) -> tuple[Camera, Tensor]:
    """The view at the resolution of what it shows, and how well it shows each probe, 0 to 1."""
    image = render(stand_in, trial)
    x, y, z = trial.K @ torch.addmm(trial.viewmat[:3, 3:], trial.viewmat[:3, :3], probes.means.T)
    seen = (z > trial.near) & (x > 0) & (x < trial.width * z) & (y > 0) & (y < trial.height * z)
    limits = (_BEHIND * image.depth).where(image.alpha > 0.5, torch.inf)
    rows, columns = (y / z).long(), (x / z).long()
    seen &= z < limits[rows.clamp(0, trial.height - 1), columns.clamp(0, trial.width - 1)]
    if not seen.any():
        return trial, seen.float()
    sizes = probes.scales[seen].median(dim=1).values
    wanted = _PIXELS_PER_SIZE / _FOCAL / max(float((sizes / z[seen]).median()), 1e-9)
    width = min(max(wanted, _WIDTHS[0]), _WIDTHS[1])
    credit = min(width / wanted, 1.0) * float(image.alpha.mean()) ** 0.5
    return trial.scaled(width / _TRIAL_WIDTH), seen * credit


def _covering(credits: Tensor, count: int) -> list[int]:
    """Rows of [views, probes], each the one that most adds to what those before it have shown."""
    shown, weights, chosen = torch.zeros(credits.shape[1]), torch.ones(len(credits)), []
    for _ in range(count):
        chosen.append(best := int((weights * (credits @ (1 + shown) ** -2)).argmax()))
        shown += credits[best]
        weights[best] *= _AGAIN
    return chosen
