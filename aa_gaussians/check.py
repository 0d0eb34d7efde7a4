"""`aa-gaussians check`: every back end that is present, against the float64 reference."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from types import ModuleType

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import TRAITS, Method
from aa_gaussians.native import backend, first_use
from aa_gaussians.native.loss import photometric_loss, reference_loss
from aa_gaussians.native.rasterizer import FIELDS
from aa_gaussians.native.trial import BACKGROUND, awkward_camera, random_scene, relative_error
from aa_gaussians.rendering import reference
from aa_gaussians.rendering.render import Image, render

LEAST_PSNR = {name: traits.least_psnr for name, traits in TRAITS.items()}
MOST_GRADIENT_ERROR = 1e-3


@dataclass
class Result:
    """An image, and the gradients of a fixed random weighting of its colour, alpha and depth."""

    image: Image
    gradients: dict[str, Tensor]

    @staticmethod
    def of(draw: Callable[..., Image], scene: Gaussians, camera: Camera, method: Method) -> Result:
        scene = scene.map(lambda tensor: tensor.detach().clone().requires_grad_())
        camera = replace(camera, viewmat=camera.viewmat.detach().clone().requires_grad_())
        image = draw(scene, camera, method, BACKGROUND)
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
    expected = reference_loss(image, target, BACKGROUND)
    expected.backward()
    assert image.grad is not None
    gradient = torch.empty_like(image, device=device)
    loss = photometric_loss(image.to(device), target.to(device), BACKGROUND, gradient=gradient)
    return _worst([relative_error(loss, expected.detach()), relative_error(gradient, image.grad)])


def check() -> None:
    """Compare every back end with the reference, and print a report fit for a bug tracker."""
    print(f"{platform.platform()}, Python {platform.python_version()}")
    names = ("aa-gaussians", "torch", "nerfstudio", "numpy")
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    print(", ".join(f"{name} {d.version if d else 'missing'}" for name, d in found.items()))
    targets = [(name, torch.device("cpu")) for name in backend.cpu_backends()]
    verdicts = []
    if (obstacle := backend.cuda_obstacle()) is None:
        targets.append(("cuda", torch.device("cuda", torch.cuda.current_device())))
        print(f"CUDA {torch.version.cuda}: {backend.describe('cuda')}")
    elif backend.has_nvidia_gpu():
        verdicts.append(False)
        print(f"CUDA: FAIL: this machine has a GPU, but {obstacle}")
    else:
        print(f"CUDA: not checked: {obstacle}")

    scene, camera = random_scene(120, seed=0), awkward_camera()
    expected = {name: Result.of(reference.render, scene, camera, Method(name)) for name in TRAITS}
    print(f"\n{'back end':10}{'part':10}{'PSNR (dB)':>10}{'gradient error':>16}")
    for name, device in targets:
        try:
            for row, passed in _rows(backend.load(name), scene.to(device), camera, expected):
                verdicts.append(passed)
                print(f"{name:10}{row}  {_word(passed)}")
        except RuntimeError as error:
            verdicts.append(False)
            print(f"{name:10}{error}  FAIL")
    print(f"\nVerdict: {_word(all(verdicts))}")
    if not all(verdicts):
        raise SystemExit(1)


def _rows(
    module: ModuleType, scene: Gaussians, camera: Camera, expected: dict[str, Result]
) -> Iterator[tuple[str, bool]]:
    device = scene.means.device
    with backend.using(module):
        results = {name: Result.of(render, scene, camera, Method(name)) for name in expected}
        loss_error = _loss_error(device)
    for name, result in results.items():
        score = psnr(result.image.rgb, expected[name].image.rgb)
        error = _worst(result.errors(expected[name]).values())
        passed = score >= LEAST_PSNR[name] and error <= MOST_GRADIENT_ERROR
        yield f"{name:10}{score:10.1f}{error:16.1e}", passed
    yield f"{'loss':20}{loss_error:16.1e}", loss_error <= MOST_GRADIENT_ERROR
    if device.type == "cuda":
        for name, error in first_use.differences(module, device).items():
            if not error <= first_use.MOST_DIFFERENCE:
                yield f"{name}, against the CPU's: {error:.1e}", False


def _worst(errors: Iterable[float]) -> float:
    """torch's max, unlike Python's, lets a NaN through to fail a comparison."""
    return torch.tensor(list(errors)).max().item()


def _word(passed: bool) -> str:
    return "PASS" if passed else "FAIL"
