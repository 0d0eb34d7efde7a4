"""Bounds and culling never drop a fragment that the reference keeps."""

import math
from dataclasses import replace

import pytest
import torch

from aa_gaussians import Camera, Method, render
from aa_gaussians.check import random_scene
from aa_gaussians.rendering import reference


def one_gaussian_and_a_camera(seed):
    """Beside, behind, across or around the camera, from a speck to a huge needle or sheet."""
    generator = torch.Generator().manual_seed(seed)
    u = torch.rand(6, generator=generator).tolist()
    distance = 10 ** (2 * u[0] - 1)
    scene = random_scene(1, seed, size=distance * 10 ** (-2 * u[1]), elongation=1.3)
    scene.means *= distance / scene.means.norm()
    if seed % 3 == 0:
        scene.means[0, 2] *= 0.02  # on the image plane
    elif seed % 3 == 1:
        scene.means[0, 2].abs_()
    scene.sampling_rates = None
    focal = 24 / math.tan(math.radians((60, 120, 170, 170)[seed % 4]) / 2)
    K = [[focal, 0, 48 * (0.3 + 0.4 * u[2])], [0, focal * (0.8 + 0.4 * u[3]), 18], [0, 0, 1]]
    return scene, Camera(torch.eye(4), torch.tensor(K), 48, 36)


@pytest.mark.parametrize(
    ("name", "projection"),
    [
        *((name, "pinhole") for name in ("classic", "mip", "analytic", "aaa")),
        ("aaa", "fisheye"),
        ("aaa", "equirectangular"),
    ],
)
def test_no_fragment_is_dropped(main_device, name, projection):
    seen = behind = 0
    for seed in range(400 if name == "aaa" else 150):
        scene, camera = one_gaussian_and_a_camera(seed)
        camera = replace(camera, projection=projection)
        expected = reference.render(scene, camera, name).alpha
        alpha = render(scene.to(main_device), camera, name).alpha.cpu()
        assert (alpha[expected > 1.01 / 255] > 0).all(), seed
        assert (alpha - expected).abs().max() < 1.05 / 255, seed
        seen += bool(expected.any())
        behind += bool(expected.any() and scene.means[0, 2] < 0)
    assert seen > 40
    assert behind > 10 or name != "aaa"


@pytest.mark.parametrize("name", ["mip", "analytic", "aaa"])
def test_culling_changes_no_pixel(main_device, name):
    scene = random_scene(60, 3, elongation=1.2).to(main_device)
    camera = Camera.look_at((0, 0, -0.5), (0, 0, 0), (0, -1, 0), 12, 64, 48)
    with_it, without = (render(scene, camera, Method(name, culling=on)) for on in (True, False))
    assert with_it.alpha.mean() > 0.05
    assert torch.allclose(with_it.alpha, without.alpha, atol=2e-4)
