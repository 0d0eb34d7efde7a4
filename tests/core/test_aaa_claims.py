"""What AAA-Gaussians claims. Each test also shows that `classic` fails it."""

import math
from dataclasses import replace

import torch

from aa_gaussians import Camera, Gaussians, render
from aa_gaussians.check import psnr, random_scene


def looking(yaw=0.0, focal=40, side=33):
    target = (math.sin(yaw), 0, math.cos(yaw))
    return Camera.look_at((0, 0, 0), target, (0, -1, 0), focal, side, side)


def test_a_wide_frame_crops_to_the_normal_one(main_device):
    scene = random_scene(12, 0, size=0.35, elongation=0.3)
    angles = torch.arange(12) * math.pi / 6
    scene.means = torch.stack([1.3 * angles.cos(), 1.3 * angles.sin(), 1 + 0.02 * angles], 1)
    scene = scene.to(main_device)

    def score(method):
        normal = render(scene, looking(), method)
        assert normal.alpha.mean() > 0.02
        return psnr(render(scene, looking(side=99), method).rgb[33:66, 33:66], normal.rgb)

    assert score("aaa") >= 50 > score("classic")


def test_turning_the_camera_keeps_each_rays_colour(main_device):
    # At this low sampling rate the filter no longer depends on depth.
    scene = random_scene(80, 1, size=0.15)
    scene.means[:, 2] += 3
    scene = replace(scene, sampling_rates=torch.full((80,), 8.0)).to(main_device)

    def colour_along_z(yaw, method):
        camera = looking(yaw, focal=60, side=1)
        camera.K[0, 2] += 60 * math.tan(yaw)
        return render(scene, camera, method).rgb[0, 0]

    def change(method):
        colours = torch.stack([colour_along_z(yaw / 10, method) for yaw in range(-6, 7)])
        assert colours.min() > 0.05
        return (colours - colours[6]).abs().max()

    assert change("aaa") < 1e-3 and change("classic") > 0.03


def test_a_large_gaussian_outlives_its_centre_passing_behind(main_device):
    def coverage(z, method):
        floor = Gaussians(
            torch.tensor([[0, 0.5, z]]),
            torch.tensor([[1.0, 0, 0, 0]]),
            torch.tensor([[1.0, 0.02, 3.0]]),
            torch.tensor([0.9]),
            torch.ones(1, 1, 3),
        )
        return render(floor.to(main_device), looking(), method).alpha.mean()

    assert 0.9 < coverage(-0.03, "aaa") / coverage(0.03, "aaa") <= 1
    assert coverage(-0.03, "aaa") > 0.1
    assert coverage(-0.03, "classic") == 0 < coverage(0.03, "classic")
