"""`aa-gaussians check`: every back end that is present, against the float64 reference."""

from __future__ import annotations

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import metadata
from typing import get_args

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method, MethodName
from aa_gaussians.native import backend
from aa_gaussians.native.loss import photometric_loss, reference_loss
from aa_gaussians.native.rasterizer import FIELDS
from aa_gaussians.rendering import reference
from aa_gaussians.rendering.render import Image, render

LEAST_PSNR = {"classic": 60, "mip": 60, "analytic": 55, "aaa": 50}
MOST_GRADIENT_ERROR = 1e-3
_BACKGROUND = (0.2, 0.5, 0.9)


def random_scene(count: int, seed: int, size: float = 0.08, elongation: float = 0.7) -> Gaussians:
    """Overlapping Gaussians of varied shape around the origin."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, generator=generator)

    return Gaussians(
        means=0.6 * normal(3),
        quats=normal(4),
        scales=size * (elongation * normal(3)).exp(),
        opacities=(1.5 * normal()).sigmoid(),
        sh=normal(16, 3) * torch.tensor([1.0] + [0.15] * 15)[:, None],
        sampling_rates=30 * (0.3 * normal()).exp(),
    )


def awkward_camera(width: int = 53, height: int = 38) -> Camera:
    """Off-centre, with unequal focal lengths, and no multiple of a tile."""
    camera = Camera.look_at((1.2, -0.9, -3.0), (0.0, 0.0, 0.0), (0.1, -1.0, 0.0), 1, width, height)
    K = [[1.1 * width, 0, 0.43 * width], [0, 0.95 * width, 0.56 * height], [0, 0, 1]]
    return replace(camera, K=torch.tensor(K))


def psnr(a: Tensor, b: Tensor) -> float:
    error = (a.detach().cpu().double() - b.detach().cpu()).square().mean().item()
    return -10 * math.log10(error) if error != 0 else math.inf


def relative_error(value: Tensor, expected: Tensor) -> float:
    return ((value.cpu().double() - expected).norm() / expected.double().norm()).item()


@dataclass
class Result:
    """An image, and the gradients of a fixed random weighting of its colour, alpha and depth."""

    image: Image
    gradients: dict[str, Tensor]

    @staticmethod
    def of(draw: Callable[..., Image], scene: Gaussians, camera: Camera, method: Method) -> Result:
        scene = scene.map(lambda tensor: tensor.detach().clone().requires_grad_())
        camera = replace(camera, viewmat=camera.viewmat.detach().clone().requires_grad_())
        image = draw(scene, camera, method, _BACKGROUND)
        channels = torch.dstack([image.rgb, image.alpha, image.depth * image.alpha])
        weights = torch.randn(channels.shape, generator=torch.Generator().manual_seed(0))
        leaves = {name: getattr(scene, name) for name in FIELDS} | {"viewmat": camera.viewmat}
        total = (channels * weights.to(channels)).sum()
        gradients = torch.autograd.grad(total, list(leaves.values()))
        return Result(image, dict(zip(leaves, gradients, strict=True)))

    def errors(self, expected: Result) -> dict[str, float]:
        return {k: relative_error(v, expected.gradients[k]) for k, v in self.gradients.items()}


def _loss_error(device: torch.device) -> float:
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(70, 45, 3, generator=generator, requires_grad=True)
    target = torch.randint(256, (70, 45, 4), generator=generator, dtype=torch.uint8)
    expected = reference_loss(image, target, _BACKGROUND)
    expected.backward()
    assert image.grad is not None
    gradient = torch.empty_like(image, device=device)
    loss = photometric_loss(image.to(device), target.to(device), _BACKGROUND, gradient=gradient)
    errors = [relative_error(loss, expected.detach()), relative_error(gradient, image.grad)]
    return torch.tensor(errors).max().item()


def check() -> None:
    """Compare every back end with the reference, and print a report fit for a bug tracker."""
    print(f"{platform.platform()}, Python {platform.python_version()}")
    names = ("aa-gaussians", "torch", "nerfstudio", "numpy")
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    print(", ".join(f"{name} {d.version if d else 'missing'}" for name, d in found.items()))
    targets = [(name, torch.device("cpu")) for name in backend.cpu_backends()]
    if obstacle := backend.cuda_obstacle():
        print(f"CUDA: not checked: {obstacle}")
    else:
        targets.append(("cuda", backend.default_device()))
        print(f"CUDA {torch.version.cuda}: {backend.describe('cuda')}")

    scene, camera = random_scene(120, seed=0), awkward_camera()
    methods = [Method(name) for name in get_args(MethodName)]
    expected = {method: Result.of(reference.render, scene, camera, method) for method in methods}
    print(f"\n{'back end':10}{'part':10}{'PSNR (dB)':>10}{'gradient error':>16}")
    verdicts = []
    for name, device in targets:
        with backend.using(backend.load(name)):
            for method in methods:
                result = Result.of(render, scene.to(device), camera, method)
                score = psnr(result.image.rgb, expected[method].image.rgb)
                # torch's max, unlike Python's, lets a NaN through to fail the comparison.
                error = torch.tensor(list(result.errors(expected[method]).values())).max().item()
                verdicts.append(score >= LEAST_PSNR[method.name] and error <= MOST_GRADIENT_ERROR)
                print(f"{name:10}{method.name:10}{score:10.1f}{error:16.1e}  {_word(verdicts[-1])}")
            error = _loss_error(device)
            verdicts.append(error <= MOST_GRADIENT_ERROR)
            print(f"{name:10}{'loss':20}{error:16.1e}  {_word(verdicts[-1])}")
    print(f"\nVerdict: {_word(all(verdicts))}")
    if not all(verdicts):
        raise SystemExit(1)


def _word(passed: bool) -> str:
    return "PASS" if passed else "FAIL"
