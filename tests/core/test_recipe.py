"""What the default recipe adds to plain fitting: seeds, sky, clear air, exposures and depth."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
import yard

from aa_gaussians import Camera, Fitter, Recipe, formats, render
from aa_gaussians.captures.reading import read_capture
from aa_gaussians.evaluation.levels import Scorer
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.protocol import OURS, PUBLISHED
from aa_gaussians.training import sizing
from aa_gaussians.training.corrections.exposure import GAINS, VIGNETTING
from aa_gaussians.training.corrections.exposure_guess import ExposureGuess
from aa_gaussians.training.initialise import initial_gaussians
from aa_gaussians.training.loop import TrainingLoop
from aa_gaussians.training.loop_options import LoopOptions

IN_PLACE = {"orientation_method": "none", "center_method": "none", "auto_scale_poses": False}
STEPS = 300


def loop_on(data, steps=STEPS, most=3000, method="mip", resume=None, **options):
    capture = read_capture(data, eval_mode="interval", **IN_PLACE)
    recipe = Recipe(max_gaussians=most)
    return TrainingLoop(capture, method, steps, recipe, LoopOptions(**options), resume=resume)


def run(loop, until=None):
    while loop.fitter.steps_done < (until or loop.total_steps):
        loop.step()
    return loop


def unseen(**looks):
    return [(camera, *yard.trace(camera, **looks)[:2]) for camera in yard.cameras(5, phase=0.37)]


def true_psnr(loop):
    scene = loop.fitter.scene()
    pairs = [(render(scene, c).rgb.clamp(0, 1), torch.from_numpy(rgb)) for c, rgb, _ in unseen()]
    return np.mean([psnr(*pair) for pair in pairs])


@pytest.fixture(scope="module")
def outdoors(tmp_path_factory):
    return yard.write_yard(tmp_path_factory.mktemp("yard"))


@pytest.fixture(scope="module")
def trained(outdoors):
    return run(loop_on(outdoors))


@pytest.mark.parametrize("points", [300, 0])
def test_stereo_seeds_lie_on_the_surfaces(points, tmp_path):
    loop = loop_on(yard.write_yard(tmp_path, points=points), find_sky=False)
    gaps = yard.off_surface(loop.fitter.scene().means.numpy())
    assert len(gaps) > 1200 and np.quantile(gaps, 0.9) < 0.2  # the walls are 5.5 away


def test_as_published_nothing_is_added_to_the_seeds_or_learned_about_the_photos(outdoors):
    loop = TrainingLoop(read_capture(outdoors), "mip", 100, protocol=PUBLISHED)
    assert len(loop.fitter) == 300 and loop.exposures is None
    assert loop.fitter.scene().opacities.tolist() == pytest.approx([0.1] * 300)
    settings = loop.fitter.optimizer_settings()
    assert not (settings["sparse"] or settings["size_power"] or loop.fitter.plan.recipe.l2_lambda)


def test_the_budget_does_not_follow_the_seed_count(outdoors, tmp_path):
    few, many = (
        loop_on(d, most=None) for d in (outdoors, yard.write_yard(tmp_path, points=90_000))
    )
    assert few.fitter.plan.cap == many.fitter.plan.cap
    assert len(many.fitter) < 0.9 * many.fitter.plan.cap  # which leaves room to divide


def test_the_budget_counts_only_the_pixels_that_show_something(outdoors):
    cameras = [view.camera.scaled(10) for view in read_capture(outdoors).train_views * 9]
    whole, half, thin = (sizing.budget(cameras, 0, OURS, shown) for shown in (1, 0.49, 0.01))
    assert half == pytest.approx(0.7 * whole, abs=1) and thin == pytest.approx(whole / 2, abs=1)
    assert sizing.budget(cameras, 0, PUBLISHED, 0.1) == sizing.budget(cameras, 0, PUBLISHED)


def test_the_sky_takes_nothing_from_the_budget(outdoors):
    capture = read_capture(outdoors)
    found, ignored = (
        TrainingLoop(capture, "mip", 10, options=LoopOptions(find_sky=find)).fitter.budget
        for find in (True, False)
    )
    assert 0.5 * ignored < found < 0.95 * ignored


def near_share_of_sky(loop):
    scene = loop.fitter.scene()
    near = scene[scene.means.norm(dim=1) < 10 * yard.HALF]
    shares = []
    for camera, _, depth in unseen():
        clear = -torch.max_pool2d(-torch.from_numpy(depth == 0).float()[None], 7, 1, 3)[0] > 0
        shares.append(render(near, camera).alpha[clear])
    return torch.cat(shares).mean()


def test_the_sky_is_far_away_and_all_around(outdoors, trained):
    assert near_share_of_sky(trained) < 0.1
    assert near_share_of_sky(run(loop_on(outdoors, find_sky=False))) > 0.8
    assert true_psnr(trained) > 25
    zenith = Camera.look_at((2, 2, 3), (2, 2.1, 9), (1, 0, 0), 20, 16, 16)  # which no photo shows
    above = render(trained.fitter.scene(), zenith).rgb.clamp(0, 1)
    assert (above - torch.tensor(yard.SKY)).abs().max() < 0.1


@pytest.mark.parametrize(
    "looks",
    [
        {"above": (0.95, 0.95, 0.95), "paint": (0.95, 0.95, 0.95)},
        {"above": (0.82, 0.82, 0.82)},
        {"above": (0.5, 0.6, 0.9), "paint": (0.5, 0.6, 0.9)},
        {"above": (0.7, 0.6, 0.4)},
    ],
    ids=["white room", "white ceiling", "blue room", "wooden ceiling"],
)
def test_a_room_has_no_sky(looks, tmp_path):
    loop = loop_on(yard.write_yard(tmp_path, **looks), stereo_seeds=False)
    assert loop.state_dict()["outset"]["sky_distance"] is None and len(loop.fitter) == 300


def test_fog_is_cleared_and_a_small_near_thing_is_not():
    cameras = yard.cameras()
    walls = np.vstack([yard.trace(camera)[2][24::8, ::8].reshape(-1, 3) for camera in cameras])
    ahead = [camera.position + 0.5 * camera.viewmat[2, :3] for camera in cameras]
    thing = ahead[12] + 0.01 * torch.eye(3)
    landmarks = torch.cat([torch.from_numpy(walls).float(), thing])
    scene = initial_gaussians(cameras, torch.cat([landmarks, ahead[0][None]]), None, 0)
    scene.scales.fill_(0.05)
    recipe = Recipe(densify_grad_thresh=1.0)
    fitter = Fitter(scene, cameras, "mip", recipe, 100, landmarks=landmarks, clear_air=True)
    for _ in range(20):
        fitter.step(cameras[0], torch.zeros(64, 96, 3), mask=torch.zeros(64, 96, dtype=torch.bool))
    assert len(fitter) == len(landmarks)
    assert torch.equal(fitter.scene().means.sort(0).values, landmarks.sort(0).values)


def _gains(index):
    """A drift, as in a video, and a little that no neighbour tells of."""
    angle = 2 * np.pi * index / 24
    return 0.2 * np.sin(3 * angle + np.array([0, 0.3, 0.6])) + 0.03 * (-1) ** index


def _through_a_lens(index, rgb):
    rows, columns = np.indices((64, 96)) + 0.5
    offsets = ((rows - 32) ** 2 + (columns - 48) ** 2) / (32**2 + 48**2)
    return rgb * np.exp(_gains(index) - 0.3 * (offsets - offsets.mean())[..., None])


def test_exposure_white_balance_and_vignetting_stay_out_of_the_scene(trained, tmp_path):
    data = yard.write_yard(tmp_path, _through_a_lens)
    loop, without = run(loop_on(data)), run(loop_on(data, learn_exposure=False))
    steady, absorbed = true_psnr(trained), true_psnr(without)
    assert steady - absorbed > 4 and true_psnr(loop) - absorbed > 0.7 * (steady - absorbed)
    wanted = np.array([_gains(index) for index in range(24) if index % 8])
    assert np.abs(loop.exposures.table[:, GAINS].numpy() - wanted).mean() < 0.05
    assert loop.exposures.table[:, VIGNETTING].mean() == pytest.approx(-0.3, abs=0.1)

    views = read_capture(data, eval_mode="interval", **IN_PLACE).eval_views
    scorer = Scorer(loop.fitter.scene(), (0, 0, 0))
    guessing = replace(scorer, expose=ExposureGuess(loop.exposures.state_dict()))
    assert guessing.summary(views)["psnr"] > scorer.summary(views)["psnr"] + 0.5
    image = next(guessing.score(views[1])).image
    views[1].photo.path.write_bytes(views[0].photo.path.read_bytes())
    assert torch.equal(next(guessing.score(views[1])).image, image)  # the photo is not consulted


def test_a_steady_camera_gets_no_gains(trained):
    assert trained.exposures.table[:, :4].abs().max() < 0.08


def depth_error(loop):
    scene, errors = loop.fitter.scene(), []
    for camera, _, depth in unseen():
        errors.append(np.abs(render(scene, camera).depth.numpy()[depth > 0] / depth[depth > 0] - 1))
    return np.median(np.concatenate(errors))


def test_measured_depth_seeds_and_guides_plain_walls(tmp_path):
    data = yard.write_yard(tmp_path, depth_unit=1e-3, points=0, texture=0.0, above=(0, 0, 0))
    loop = loop_on(data, 150)
    assert yard.off_surface(loop.fitter.scene().means.numpy()).max() < 0.05
    guided = depth_error(run(loop))
    assert guided < 0.02 and 5 * guided < depth_error(run(loop_on(data, 150, depth_weight=0.0)))
    assert guided < 0.7 * depth_error(run(loop_on(data, 150, depth_weight=1e-9)))  # seeds alone


@pytest.mark.parametrize("unit", [1e-2, 5e-4])
def test_depth_in_the_wrong_unit_is_named_and_left_out(unit, outdoors, tmp_path):
    loop = run(loop_on(yard.write_yard(tmp_path, depth_unit=unit)), 5)
    assert "--depth-unit-scale-factor" in next(note.text for note in loop.notes if note.warning)
    assert torch.equal(loop.fitter.scene().means, run(loop_on(outdoors), 5).fitter.scene().means)


def assert_resumes_exactly(make, steps, between=lambda: None):
    whole, file = run(make(None), steps // 3), io.BytesIO()
    torch.save(whole.state_dict(), file)
    file.seek(0)
    between()
    resumed = make(state := torch.load(file, weights_only=True))
    resumed.load_state_dict(state)
    run(whole), run(resumed)
    assert torch.equal(whole.exposures.table, resumed.exposures.table)
    for name, tensor in whole.fitter.scene().tensors().items():
        assert torch.equal(tensor, getattr(resumed.fitter.scene(), name)), name


def test_a_run_with_sky_depth_and_exposures_resumes_bit_for_bit(tmp_path):
    data = yard.write_yard(tmp_path, _through_a_lens, depth_unit=1e-3)
    assert_resumes_exactly(lambda state: loop_on(data, 70, resume=state), 70)


def test_a_run_from_a_file_keeps_its_scene_and_resumes_without_it(outdoors, trained, tmp_path):
    formats.save(trained.fitter.scene(), file := tmp_path / "scene.ply")
    loop = loop_on(outdoors, 100, init_from=file)
    assert len(loop.fitter) == len(trained.fitter)
    assert true_psnr(run(loop)) > true_psnr(trained) - 0.5 and near_share_of_sky(loop) < 0.1
    assert_resumes_exactly(
        lambda s: loop_on(outdoors, 40, resume=s, init_from=file), 40, file.unlink
    )
    with pytest.raises(ValueError, match="random_init and init_from"):
        loop_on(outdoors, init_from=file, random_init=True)
