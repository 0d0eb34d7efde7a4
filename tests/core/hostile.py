"""Scenes that must not crash, hang or poison. Run as a script, it checks the modules given."""

import math
import sys
from dataclasses import replace

import native_builds
import torch

from aa_gaussians import Method, render
from aa_gaussians.check import Result, awkward_camera, random_scene
from aa_gaussians.native import backend
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.recipe import Recipe

METHODS = [
    *(Method(name) for name in ("classic", "mip", "analytic", "aaa")),
    Method("aaa", filter_3d=False, culling=False),
    Method("aaa", evaluate_3d=False),
]


def check_non_finite_gaussians_are_skipped(method, device):
    scene, camera = random_scene(70, 0), awkward_camera(35, 21)
    row = 0
    for name, tensor in scene.tensors().items():
        for value in (math.nan, math.inf, -math.inf):
            # An infinite rate is no filter, and classic reads no rates.
            if name != "sampling_rates" or (
                value != math.inf and method.filter_3d and method.name != "classic"
            ):
                tensor.view(70, -1)[row, -1] = value
                row += 1
    result = Result.of(render, scene.to(device), camera, method)
    expected = Result.of(render, scene[row:].to(device), camera, method)
    assert torch.allclose(result.image.rgb, expected.image.rgb, atol=1e-6)
    assert torch.allclose(result.image.depth, expected.image.depth, atol=1e-5)
    for name, gradient in result.gradients.items():
        if name != "viewmat":
            assert not gradient[:row].any()
        wanted = expected.gradients[name]
        assert torch.allclose(gradient[-len(wanted) :], wanted, atol=1e-4 * wanted.abs().max())


def extreme_scene():
    scene = random_scene(133, 1)
    values = torch.tensor([0, 1e-38, 1e-20, 1e-7, 1e4, 1e9, 1e19, 3e38, -1, -1e30])
    generator = torch.Generator().manual_seed(0)
    for tensor in scene.tensors().values():
        noise = values[torch.randint(len(values), tensor.shape, generator=generator)]
        tensor.copy_(tensor.where(torch.rand(tensor.shape, generator=generator) > 0.12, noise))
    scene.sh.clamp_(-3, 3)
    scene.scales[: len(values)] = values[:, None]
    scene.scales.abs_()  # negative ones are refused
    scene.quats[-1], scene.means[-2] = 0, awkward_camera().position
    return scene


def check_extreme_gaussians_stay_finite(method, device):
    scene, cameras = extreme_scene().to(device), [awkward_camera(35, 21)]
    if method == Method("aaa"):
        cameras += [replace(cameras[0], projection=p) for p in ("fisheye", "equirectangular")]
    for camera in cameras:
        result = Result.of(render, scene, camera, method)
        tensors = [*vars(result.image).values(), *result.gradients.values()]
        assert all(tensor.isfinite().all() for tensor in tensors)
        assert 0 <= result.image.alpha.min() <= result.image.alpha.max() <= 1 + 1e-5
        for subpixels in (4, "auto"):
            assert render(scene, camera, method, subpixels=subpixels).rgb.isfinite().all()


def check_training_runs_on_ragged_sizes(method, device):
    camera = awkward_camera(67, 21)
    scene = random_scene(133, 2).to(device)
    fitter = Fitter(scene, [camera], method, Recipe(), 30, reduce=None if method.smooths else id)
    target = torch.full((21, 67, 4), 200, dtype=torch.uint8, device=device)
    losses = [fitter.step(camera, target, (1, 1, 1), target[..., 0] > 0) for _ in range(2)]
    assert fitter.finite() and all(0 < loss < 1 for loss in losses)


CHECKS = [
    check_non_finite_gaussians_are_skipped,
    check_extreme_gaussians_stay_finite,
    check_training_runs_on_ragged_sizes,
]

if __name__ == "__main__":
    for path in sys.argv[1:]:
        with backend.using(native_builds.load(path)):
            for check in CHECKS:
                for method in METHODS:
                    check(method, "cpu")
        print("clean", path)
