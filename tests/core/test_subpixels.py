from dataclasses import replace

import pytest
import torch
from torch.nn.functional import avg_pool2d

from aa_gaussians import Camera, render
from aa_gaussians.check import awkward_camera, psnr, random_scene
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates
from aa_gaussians.rendering.subpixels import plan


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


def test_auto_subdivides_only_where_it_is_needed(main_device):
    scene, camera = trained_through([facing(5, 64, 64)]), facing(5, 64, 64)
    scene.lowest_rates[scene.means[:, 0] > 0] *= 4
    scene = scene.to(main_device)
    shares = dict(plan(scene, camera))
    assert shares[1][32, 20] == 1 and shares[4][32, 44] == 1
    expected = sum(render(scene, camera, subpixels=k).rgb * w[..., None] for k, w in shares.items())
    assert torch.allclose(render(scene, camera, subpixels="auto").rgb, expected, atol=1e-5)
    # No seam: the shares add up to one, and change little from a pixel to the next.
    assert torch.allclose(sum(shares.values()), torch.ones_like(shares[1]))
    assert max(w.diff(dim=d).abs().max() for w in shares.values() for d in (0, 1)) < 0.3


def test_auto_does_not_jump_as_the_camera_backs_away():
    scene = trained_through([facing(5, 32, 32)])
    levels = []
    for distance in 5 * 1.001 ** torch.arange(1200):
        shares = plan(scene, facing(distance.item(), 32, 32))
        level = sum((k.bit_length() - 1) * (1 if w is None else w) for k, w in shares)
        levels.append(torch.zeros(32, 32) + level)
    assert levels[0].max() == 0 and levels[-1].min() == 2
    assert torch.stack(levels).diff(dim=0).abs().max() < 0.05


def test_auto_takes_one_pass_at_most_zooms_of_an_even_scene():
    camera = facing(8, 200)
    scene = trained_through([camera, facing(9, 200)])
    zooms = 2 ** torch.linspace(0, 3, 200)
    plans = [plan(scene, camera.scaled(1 / zoom.item())) for zoom in zooms]
    assert max(map(len, plans)) == 2
    assert sum(len(layers) == 1 for layers in plans) > 0.75 * len(plans)


def test_a_part_that_needs_a_little_less_does_not_cost_a_second_pass():
    scene = trained_through([facing(5)])
    scene.lowest_rates[scene.means[:, 0] > 0.6] *= 0.55
    assert plan(scene, facing(5).scaled(1 / 2)) == [(2, None)]
