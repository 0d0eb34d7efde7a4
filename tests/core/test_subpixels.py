from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.functional import avg_pool2d

from aa_gaussians import Camera, render
from aa_gaussians.check import awkward_camera, psnr, random_scene
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates
from aa_gaussians.rendering.resize import resized
from aa_gaussians.rendering.subpixels import samples_across


def averaged(image, side):
    return avg_pool2d(torch.atleast_3d(image).permute(2, 0, 1), side).permute(1, 2, 0).squeeze(2)


def facing(distance, focal=128, side=128):
    return Camera.look_at((0, 0, -distance), (0, 0, 0), (0, -1, 0), focal, side, side)


def trained_through(cameras, scene=None):
    scene = scene or random_scene(3000, 0, size=0.012, elongation=0.4)
    highest, lowest = sampling_rates(scene.means, camera_table(cameras))
    return replace(scene, sampling_rates=highest, lowest_rates=lowest)


@pytest.mark.parametrize("side", [2, 3, 6, 8])
@pytest.mark.parametrize("method", ["mip", "aaa"])
def test_subpixels_are_the_finer_image_averaged(device, method, side):
    scene, camera = random_scene(80, 0).to(device), awkward_camera(11, 7)
    fine = render(scene, camera.scaled(side), method, (1, 0.5, 0))
    for differentiable in (False, True):
        scene.means.requires_grad_(differentiable)
        image = render(scene, camera, method, (1, 0.5, 0), side)
        assert torch.allclose(image.rgb, averaged(fine.rgb, side), atol=1e-5)
        assert torch.allclose(image.alpha, averaged(fine.alpha, side), atol=1e-5)
        weighted = averaged(fine.depth * fine.alpha, side)
        assert torch.allclose(image.depth * image.alpha, weighted, atol=1e-4)
        assert image.rgb.requires_grad == differentiable


def test_auto_leaves_training_views_alone_at_any_distance():
    cameras = [facing(distance) for distance in (3, 6, 40)]
    scene = trained_through(cameras)
    for camera in cameras:
        assert torch.equal(render(scene, camera, subpixels="auto").rgb, render(scene, camera).rgb)


@pytest.mark.parametrize("level", [2, 4, 8])
def test_auto_recovers_the_full_size_image_averaged_down(level):
    scene, small = trained_through([facing(5)]), facing(5).scaled(1 / level)
    limit = averaged(render(scene, facing(5)).rgb, level)
    assert psnr(render(scene, small, subpixels="auto").rgb, limit) > 70
    # At half size, the 2D filter alone is nearly right: 55 dB.
    assert psnr(render(scene, small).rgb, limit) < (60 if level == 2 else 45)


def test_auto_subdivides_for_the_half_of_a_view_that_needs_it():
    scene, camera = trained_through([facing(5, 64, 64)]), facing(5, 64, 64)
    for rates in (scene.lowest_rates, scene.sampling_rates):
        rates[scene.means[:, 0] > 0] *= 4
    fine = render(scene, camera, subpixels=4).rgb[:, 36:]
    auto, plain = (render(scene, camera, subpixels=k).rgb[:, 36:] for k in ("auto", 1))
    assert samples_across(scene, camera) > 2.5 and psnr(auto, fine) > psnr(plain, fine) + 6


def test_a_part_that_needs_a_little_less_keeps_the_levels_whole():
    scene = trained_through([facing(5)])
    scene.lowest_rates[scene.means[:, 0] > 0.6] *= 0.55
    assert samples_across(scene, facing(5).scaled(1 / 2)) == 2


def test_auto_does_not_pop_as_the_camera_backs_away():
    scene = trained_through([facing(5, 64, 64)])
    cameras = [facing(5 * 1.002**step, 64, 64) for step in range(700)]
    sides = torch.tensor([samples_across(scene, camera) for camera in cameras])
    octaves = sides.log2().diff()
    assert sides[0] == 1 and sides[-1] == 4 and octaves.min() >= 0 and octaves.max() < 0.45
    for index in octaves.topk(5).indices.tolist():
        camera = cameras[index + 1]
        with mock.patch(f"{render.__module__}.samples_across", return_value=sides[index].item()):
            before = render(scene, camera, subpixels="auto").rgb
        assert psnr(render(scene, camera, subpixels="auto").rgb, before) > 48


def test_no_zoom_takes_many_more_samples_than_the_full_size():
    camera = facing(8, 200)
    scene = trained_through([camera, facing(9, 200), facing(7, 200)])
    for zoom in (2 ** torch.linspace(0, 3, 200)).tolist():
        assert 0.7 < samples_across(scene, camera.scaled(1 / zoom)) / zoom < 1.2


@pytest.mark.parametrize("zoom", [1.4, 1.6, 2.5, 5])
def test_between_the_levels_auto_is_the_finer_image_averaged(main_device, zoom):
    camera = Camera.look_at((0, 0, -5), (0, 0, 0), (0, -1, 0), 60, 60, 30)
    scene = trained_through([camera], random_scene(100, 0, size=0.15)).to(main_device)
    small = camera.scaled(1 / zoom)
    assert samples_across(scene, small) % 1
    image = render(scene, small, background=(1, 0.5, 0), subpixels="auto")
    fine = render(scene, small, background=(1, 0.5, 0), subpixels=round(2 * zoom))
    assert psnr(image.rgb, fine.rgb) > 45 and psnr(image.alpha, fine.alpha) > 45
    assert 0 <= image.alpha.min() < image.alpha.max() <= 1
    assert torch.equal(image.depth > 0, image.alpha > 0)
    assert 3 < image.depth[image.alpha > 0].min() < image.depth.max() < 7


def test_resizing_gives_the_true_means_of_a_smooth_image():
    def means(width, height):  # of a product of sines, integrated over each pixel
        x, y = (-(9 * torch.linspace(0, 1, n + 1)).cos().diff() * n / 9 for n in (width, height))
        return y.outer(x)

    errors = [
        (resized(means(37, 29), 25, 11, sharp) - means(25, 11))[1:-1, 1:-1].abs().max()
        for sharp in (True, False)
    ]
    assert errors[0] < 3e-3 and errors[0] < errors[1] / 3


def test_gradients_pass_through_a_fraction_of_subpixels():
    scene, camera = trained_through([facing(5, 48, 48)]), facing(5, 32, 32)
    assert samples_across(scene, camera) % 1
    scene.sh = scene.sh.abs().requires_grad_()  # so that the image is linear in it
    weights = torch.rand(32, 32, 3, generator=torch.Generator().manual_seed(0))
    before = (render(scene, camera, subpixels="auto").rgb * weights).sum()
    before.backward()
    after = render(replace(scene, sh=scene.sh + 1), camera, subpixels="auto").rgb * weights
    assert (after.sum() - before).item() == pytest.approx(scene.sh.grad.sum().item(), rel=1e-3)


def test_auto_follows_a_scene_that_changes(main_device):
    scene, camera = trained_through([facing(5)]).to(main_device), facing(5).scaled(1 / 4)
    assert samples_across(scene, camera) == 4
    scene.lowest_rates /= 2
    assert samples_across(scene, camera) == 2
    assert samples_across(replace(scene, lowest_rates=scene.lowest_rates / 2), camera) == 1
