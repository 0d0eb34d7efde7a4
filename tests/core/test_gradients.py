"""The hand-written backward passes against the reference's autograd."""

import functools
from dataclasses import replace

import pytest
import torch

from aa_gaussians import Method, render
from aa_gaussians.check import (
    MOST_GRADIENT_ERROR,
    Result,
    awkward_camera,
    random_scene,
    relative_error,
)
from aa_gaussians.rendering import reference
from aa_gaussians.rendering.render import average_down

METHODS = [
    *(Method(name) for name in ("classic", "mip", "analytic", "aaa")),
    Method("analytic", filter_3d=False),
    Method("aaa", filter_3d=False),
    Method("aaa", sort_per_pixel=False),
    Method("aaa", evaluate_3d=False),
]


@functools.cache
def case(name, method):
    scene, camera = random_scene(100, 11), awkward_camera(37, 29)
    if name == "close":  # clamped Jacobians, capped alphas, and pixels that stop early
        scene = random_scene(100, 12, size=0.2, elongation=0.5)
        scene.means *= 1.6
        scene.opacities[::3] = 1.0
        scene.sh = scene.sh[:, :4]
        camera.viewmat[2, 3] -= 1.0
    elif name == "far":  # much smaller than a pixel
        scene = replace(random_scene(100, 13, size=0.04), sampling_rates=None)
        camera.viewmat[2, 3] += 3.0
    elif name == "tangled":  # more overlap than the GPU's queues hold
        scene = random_scene(300, 14, size=0.2, elongation=0.8)
        scene.opacities *= 0.3
        camera = awkward_camera(16, 12)
    elif name == "panorama":
        K = torch.tensor([[6.0, 0, 18.5], [0, 9.0, 14.5], [0, 0, 1]])
        camera = replace(camera, viewmat=torch.eye(4), K=K, projection="equirectangular")
    return scene, camera, Result.of(reference.render, scene, camera, method)


def assert_gradients_match(name, method, device):
    scene, camera, expected = case(name, method)
    errors = Result.of(render, scene.to(device), camera, method).errors(expected)
    assert all(error <= MOST_GRADIENT_ERROR for error in errors.values()), errors


@pytest.mark.parametrize("name", ["plain", "close", "far"])
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_every_gradient(device, method, name):
    assert_gradients_match(name, method, device)


@pytest.mark.parametrize("name", ["tangled", "panorama"])
def test_aaa_gradients_in_hard_views(device, name):
    assert_gradients_match(name, Method("aaa"), device)


@pytest.mark.parametrize(("method", "subpixels"), [*((m, 1) for m in METHODS[:4]), (Method(), 2)])
def test_the_intrinsics_get_a_gradient(method, subpixels):
    scene, camera, _ = case("close", method)
    camera = replace(camera, K=camera.K.clone().requires_grad_())
    weights = torch.randn(29, 37, 3, generator=torch.Generator().manual_seed(0))
    images = (
        render(scene, camera, method, subpixels=subpixels).rgb,
        average_down(reference.render(scene, camera.scaled(subpixels), method).rgb, subpixels),
    )
    found, expected = (torch.autograd.grad((x * weights).sum(), camera.K)[0] for x in images)
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=1e-3 * expected.abs().max())


def test_a_fisheyes_intrinsics_are_refused_a_gradient():
    camera = replace(awkward_camera(), projection="fisheye")
    camera.K.requires_grad_()
    with pytest.raises(ValueError, match=r"camera\.K has a gradient only for a pinhole"):
        render(random_scene(5, 0), camera, "aaa")


def test_frames_in_flight_keep_their_own_state(main_device):
    scene = random_scene(50, 1).to(main_device).map(torch.Tensor.requires_grad_)
    cameras = [awkward_camera(20 + 9 * i, 20) for i in range(4)]
    losses = [render(scene, camera).rgb.square().sum() for camera in cameras]
    together = torch.autograd.grad(sum(losses), scene.means, retain_graph=True)[0]
    again = torch.autograd.grad(sum(losses), scene.means)[0]
    apart = sum(
        torch.autograd.grad(render(scene, camera).rgb.square().sum(), scene.means)[0]
        for camera in cameras
    )
    assert relative_error(together, apart.cpu()) < 1e-5 > relative_error(again, apart.cpu())


def test_the_background_gets_a_gradient():
    background = torch.full((3,), 0.5, requires_grad=True)
    image = render(random_scene(50, 1), awkward_camera(), background=background)
    image.rgb.sum().backward()
    assert torch.allclose(background.grad, (1 - image.alpha).sum())


def test_results_do_not_depend_on_the_thread_count():
    scene, camera = random_scene(5000, 1, size=0.02), awkward_camera(130, 100)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(Result.of(render, scene, camera, Method("aaa")))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert torch.equal(result.image.rgb, results[0].image.rgb)
        assert max(result.errors(results[0]).values()) == 0
