"""Feature channels, against the reference and its autograd."""

import functools
from dataclasses import replace

import pytest
import torch

from aa_gaussians import Method, render, render_features
from aa_gaussians.check import (
    MOST_GRADIENT_ERROR,
    awkward_camera,
    psnr,
    random_scene,
    relative_error,
)
from aa_gaussians.method import TRAITS
from aa_gaussians.native import backend
from aa_gaussians.rendering import reference


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def image_and_gradients(draw, method, channels, device="cpu"):
    scene = random_scene(100, 11, size=0.12).to(device).map(torch.Tensor.requires_grad_)
    features, camera = normal(100, channels).to(device).requires_grad_(), awkward_camera(37, 22)
    camera.viewmat.requires_grad_()
    image = draw(scene, camera, features, method)
    leaves = (features, scene.means, scene.quats, scene.scales, scene.opacities, camera.viewmat)
    return image, torch.autograd.grad((image * normal(*image.shape).to(image)).sum(), leaves)


expected = functools.cache(functools.partial(image_and_gradients, reference.render_features))


@pytest.mark.parametrize(
    ("method", "channels"),
    [
        *((Method(name), 33) for name in TRAITS),
        *((Method(), channels) for channels in (1, 3, 16, 130)),
        (Method("aaa", sort_per_pixel=False), 5),
        (Method("aaa", evaluate_3d=False), 5),
    ],
    ids=str,
)
def test_images_and_gradients_match_the_reference(device, method, channels):
    image, gradients = image_and_gradients(render_features, method, channels, device)
    wanted, wanted_gradients = expected(method, channels)
    assert image.shape == (22, 37, channels) and wanted.min() < -0.5
    assert psnr(image, wanted) >= method.traits.least_psnr
    errors = list(map(relative_error, gradients, wanted_gradients))
    assert all(error <= MOST_GRADIENT_ERROR for error in errors), errors


def test_a_channel_of_ones_is_alpha_in_the_scenes_own_method(main_device):
    scene = replace(random_scene(100, 1), method=Method("aaa")).to(main_device)
    camera = replace(awkward_camera(), projection="fisheye")
    ones = torch.ones(1, 1, device=main_device).expand(100, 2)
    alpha = render(scene, camera).alpha[..., None].expand(-1, -1, 2)
    torch.testing.assert_close(render_features(scene, camera, ones), alpha)


def test_any_number_of_channels_takes_one_projection():
    scene, counts = random_scene(100, 1), []
    for draw in (render, functools.partial(render_features, features=normal(100, 200))):
        stages = []
        with backend.observing(stages.append):
            draw(scene, awkward_camera())
        counts.append(stages.count("project"))
    assert counts == [1, 1]


def test_no_gaussians_give_zeros(main_device):
    features = torch.zeros(0, 4, device=main_device, requires_grad=True)
    image = render_features(random_scene(0, 0).to(main_device), awkward_camera(), features)
    image.sum().backward()
    assert not image.any() and features.grad.shape == (0, 4)
