"""Training drops the Gaussians that add least to the images."""

from dataclasses import replace

import pytest
import torch

from aa_gaussians import Camera, Fitter, Gaussians, Recipe, render
from aa_gaussians.check import awkward_camera, random_scene
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.protocol import PUBLISHED
from aa_gaussians.training.strategies import pruning


def joined(*scenes):
    names = scenes[0].tensors()
    return Gaussians(**{name: torch.cat([getattr(s, name) for s in scenes]) for name in names})


def pruned(device, **options):
    """Two things that one camera each sees, and specks that add nothing. Nothing moves."""
    left, right = (random_scene(100, seed, size=0.1) for seed in (1, 2))
    right = replace(right, means=right.means + torch.tensor([30.0, 0, 0]))
    specks = random_scene(50, 3, size=0.01)
    specks.opacities.fill_(0.02)
    scene = joined(left, specks, right).to(device)
    cameras = [Camera.look_at((x, 0, -5), (x, 0, 0), (0, -1, 0), 40, 32, 32) for x in (0, 30)]
    names = ("means", "colour", "sh", "opacity", "scale", "rotation")
    recipe = Recipe(densify_grad_thresh=1e9, **{f"{name}_lr": 0.0 for name in names}, **options)
    fitter = Fitter(scene, cameras, "mip", recipe, 40, budget=1000)
    generator, before = torch.Generator().manual_seed(0), None
    for step in range(30):
        noise = torch.rand(32, 32, 3, generator=generator).to(device)
        fitter.step(cameras[step % 10 == 0], noise)  # the right one is rarely photographed
        before = fitter.scene() if step == 20 else before
    pairs = [(render(before, c).rgb.cpu(), render(fitter.scene(), c).rgb.cpu()) for c in cameras]
    return len(before), fitter.scene(), min(psnr(*pair) for pair in pairs)


def test_those_that_add_least_are_dropped(device, monkeypatch):
    monkeypatch.setattr(pruning, "FEW_CAMERAS", 2)
    count, scene, likeness = pruned(device)
    assert len(scene) == count - count // 5 and likeness > 40
    assert (scene.opacities < 0.021).sum() < 10


def test_a_small_scene_of_few_photos_is_kept_whole():
    count, scene, _ = pruned("cpu")
    assert len(scene) == count


@pytest.mark.parametrize(
    "cameras, options, step",
    [
        (50, {}, 1650),
        (600, {}, 2100),  # after a whole pass over the photos
        (3000, {}, None),
        (600, {"sparse_adam": False}, None),
        (600, {"opacity_decay": 0.01}, None),
        (50, {"sparse_adam": False}, 1650),
    ],
)
def test_nothing_is_dropped_before_every_photo_has_had_its_say(cameras, options, step):
    fitter = Fitter(random_scene(9, 0), [awkward_camera()], "mip", Recipe(**options), 3000)
    events = pruning.schedule(replace(fitter.plan, cameras=cameras))
    assert [event.after for event in events] == ([{step}] if step else [])


def test_as_published_nothing_is_left_out():
    scene, cameras = random_scene(9, 0), [awkward_camera()]
    fitter = Fitter(scene, cameras, "mip", Recipe(), 3000, protocol=PUBLISHED)
    assert not pruning.schedule(fitter.plan)
    assert fitter.optimizer_settings()["betas"] == (0.9, 0.999)
