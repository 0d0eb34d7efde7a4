"""Each kind of capture trains as well as a plain one, judged against the ray tracer."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from captures import (
    edit_listing,
    seed_points,
    shots,
    wide_shots,
    write_blender,
    write_colmap,
    write_transforms,
)
from nerfstudio.cameras.lie_groups import exp_map_SO3xR3
from nerfstudio.data.dataparsers.colmap_dataparser import ColmapDataParserConfig
from nerfstudio.data.dataparsers.instant_ngp_dataparser import InstantNGPDataParserConfig
from PIL import Image
from runs import GOOD, evaluate, last_state, train, true_psnr

from aa_gaussians import read_capture
from aa_gaussians.demo.scene import orbit
from aa_gaussians.runs.checkpoint import load_run
from aa_gaussians.training.corrections.grids import apply_grid
from aa_gaussians.training.corrections.rig import Rig

FAR = (4.2e6, -3.1e5, 5.3e6)  # metres, as from a survey


def with_lenses(lens_of):
    def write(folder):
        taken = [shot.with_lens(**lens_of(n, shot.lens)) for n, shot in enumerate(shots())]
        return write_transforms(folder, taken)

    return write


def saved_as(save):
    return lambda folder: write_transforms(folder, shots(), save)


def _mixed_sizes(index, lens):
    width, height = [(64, 48), (48, 64), (57, 51)][index % 3]
    return {"w": width, "h": height, "cx": width / 2, "cy": height / 2}


def _own_camera(index, lens):
    return {
        "fl_x": lens["fl_x"] * (0.9 + 0.02 * index),
        "fl_y": lens["fl_y"] * (1.2 - 0.015 * index),
    }


def _instant_ngp(folder):
    def by_angle(listing):
        listing["camera_angle_x"] = 2 * np.arctan(24 / shots()[0].lens["fl_x"])
        listing["frames"] = [
            {"file_path": frame["file_path"][:-4], "transform_matrix": frame["transform_matrix"]}
            for frame in listing["frames"]
        ]

    return edit_listing(write_transforms(folder, shots()), by_angle)


def _wide(**lens):
    return lambda folder: write_transforms(folder, wide_shots(lens))


def _sixteen_bit(shot, path):
    cv2.imwrite(str(path), shot.rgb()[..., ::-1].astype(np.uint16) * 257)


CAPTURES = {
    "COLMAP text": lambda folder: write_colmap(folder, shots(), ".txt"),
    "COLMAP binary": lambda folder: write_colmap(folder, shots(), ".bin"),
    "instant-ngp": _instant_ngp,
    "mixed sizes and orientations": with_lenses(_mixed_sizes),
    "a camera per image": with_lenses(_own_camera),
    "distortion": with_lenses(lambda *_: {"k1": -0.9, "k2": 0.8, "p1": 0.03, "p2": -0.02}),
    "off-centre, odd size": with_lenses(lambda *_: {"w": 59, "h": 55, "cx": 33.7, "cy": 24.2}),
    "16-bit": saved_as(_sixteen_bit),
    "RGBA": saved_as(lambda shot, path: Image.fromarray(shot.rgba()).save(path)),
    "fisheye": _wide(w=128, h=128, fl_x=40, fl_y=40, cx=64, cy=64, camera_model="OPENCV_FISHEYE"),
    "equirectangular": _wide(
        w=256, h=128, fl_x=128, fl_y=128, cx=128, cy=64, camera_model="EQUIRECTANGULAR"
    ),
}
STEPS = {"fisheye": 600, "equirectangular": 600}  # most of their views show nothing


def test_a_plain_capture(plain_run):
    assert true_psnr(plain_run) > GOOD


def test_a_wrong_calibration_would_not_pass(tmp_path):
    def shift(listing):
        for frame in listing["frames"]:
            frame["cx"] += 1

    data = edit_listing(write_transforms(tmp_path / "data", shots()), shift)
    assert true_psnr(train(data, tmp_path)) < GOOD - 1


@pytest.mark.parametrize("kind", CAPTURES)
def test_a_capture_trains_given_only_its_location(kind, tmp_path):
    run = train(CAPTURES[kind](tmp_path / "data"), tmp_path, steps=STEPS.get(kind, 200))
    assert true_psnr(run) > GOOD - (kind in STEPS)  # resampling into pinhole views blurs a little


@pytest.mark.parametrize("bits", [8, 16])
def test_greyscale(bits, tmp_path):
    def save(shot, path):
        grey = Image.fromarray(shot.rgb()).convert("L")
        (grey if bits == 8 else Image.fromarray(np.array(grey, np.uint16) * 257)).save(path)

    run = train(write_transforms(tmp_path / "data", shots(), save), tmp_path)
    assert true_psnr(run, grey=True) > GOOD


@pytest.mark.parametrize("place", [{"scale": 1000.0}, {"offset": FAR}], ids=["mm", "far"])
@pytest.mark.parametrize("kind", ["transforms", "colmap", "instant-ngp-data"])
def test_millimetres_and_far_from_the_origin(kind, place, tmp_path):
    if kind == "colmap":
        data = write_colmap(tmp_path / "data", shots(), ".txt", **place)
    else:
        data = write_transforms(tmp_path / "data", shots(), **place)
    named = {"colmap": ColmapDataParserConfig, "instant-ngp-data": InstantNGPDataParserConfig}
    flags = {"data__dataparser": named[kind]()} if kind in named else {}
    assert true_psnr(train(data, tmp_path, **flags), **place) > GOOD


def test_no_seed_points(tmp_path):
    place = {"scale": 1000.0, "offset": (3e6, 0, 1e6)}
    run = train(write_blender(tmp_path / "data", **place), tmp_path, steps=400)
    assert load_run(run).background == (1, 1, 1)
    assert true_psnr(run, **place) > GOOD - 1


def test_masked_pixels_reach_neither_the_loss_nor_the_scores(tmp_path):
    def capture(name, colour):
        def save(shot, path):
            left = 4 + 5 * (int(path.stem) % 6)
            image, mask = shot.rgb(), np.full((48, 48), 255, np.uint8)
            image[16:32, left : left + 12], mask[16:32, left : left + 12] = colour, 0
            Image.fromarray(image).save(path)
            Image.fromarray(mask).save(path.with_suffix(".mask.png"))

        masks = [{"mask_path": f"images/{n:03d}.mask.png"} for n in range(len(shots()))]
        taken = [replace(shot, extra=mask) for shot, mask in zip(shots(), masks, strict=True)]
        return train(write_transforms(tmp_path / name, taken, save), tmp_path)

    green, pink = capture("green", (0, 255, 0)), capture("pink", (255, 0, 255))
    assert true_psnr(green) > GOOD
    assert torch.equal(load_run(green).scene.sh, load_run(pink).scene.sh)
    scores = [{k: v for k, v in evaluate(run).items() if "fps" not in k} for run in (green, pink)]
    assert scores[0] == scores[1] and scores[0]["psnr_d1"] > GOOD - 2


def test_pose_optimisation_wins_back_most_of_what_bad_poses_lose(plain, tmp_path):
    noise = torch.randn(len(shots()), 6, generator=torch.Generator().manual_seed(0))
    noise *= torch.tensor([0.02] * 3 + [0.01] * 3)
    # No method can undo an error that all cameras share: it just puts the scene elsewhere.
    rig = Rig(orbit(len(noise), 48), range(len(noise)), torch.from_numpy(seed_points()[0]))
    errors = exp_map_SO3xR3(noise - rig.drift(noise))

    def perturb(listing):
        for frame, error in zip(listing["frames"], errors.double().numpy(), strict=True):
            pose = np.array(frame["transform_matrix"])
            pose[:3, :3], pose[:3, 3] = error[:, :3] @ pose[:3, :3], pose[:3, 3] + error[:, 3]
            frame["transform_matrix"] = pose.tolist()

    data = edit_listing(write_transforms(tmp_path / "data", shots()), perturb)
    exact = true_psnr(train(plain, tmp_path / "exact", steps=600))
    bad = true_psnr(train(data, tmp_path / "bad", steps=600))
    refined = train(data, tmp_path / "refined", steps=600, model__camera_optimizer__mode="SO3xR3")
    assert exact > 24 and exact - bad > 2
    assert true_psnr(refined) - bad > 0.7 * (exact - bad)


def test_either_correction_wins_back_most_of_what_changes_of_exposure_lose(plain, tmp_path):
    held_out = {int(photo.path.stem) for photo in read_capture(plain).evaluation}

    def capture(name, varied):
        def save(shot, path):
            index = int(path.stem)
            gain = 1 + 0.3 * np.sin(np.array([2.4, 2.5, 2.6]) * index) * varied(index)
            Image.fromarray((shot.rgb() * gain * 0.75).astype(np.uint8)).save(path)

        return write_transforms(tmp_path / name, shots(), save)

    def score(data, name, **flags):
        run = train(data, tmp_path / name, steps=400, model__color_corrected_metrics=True, **flags)
        return json.loads((run / "scores.json").read_text())["cc_psnr_d1"]

    # The same held-out photos, from training photos of one exposure: the most that can be had.
    steady = score(capture("steady", held_out.__contains__), "best", model__learn_exposure=False)
    data = capture("varied", lambda index: True)
    uncorrected = score(data, "uncorrected", model__learn_exposure=False)
    default, grid = score(data, "default"), score(data, "grid", model__use_bilateral_grid=True)
    assert steady - uncorrected > 0.3
    assert min(default, grid) - uncorrected > 0.7 * (steady - uncorrected)


def test_the_bilateral_grid_absorbs_changes_of_exposure(tmp_path):
    gains = 1 + 0.3 * np.sin(np.arange(len(shots()))[:, None] * [2.4, 2.5, 2.6])

    def save(shot, path):
        Image.fromarray((shot.rgb() * gains[int(path.stem)] * 0.75).astype(np.uint8)).save(path)

    data = write_transforms(tmp_path / "data", shots(), save)
    flags = {"model__use_bilateral_grid": True, "model__color_corrected_metrics": True}
    run = train(data, tmp_path, steps=400, data__dataparser__eval_mode="all", **flags)
    rows, before, after = last_state(run)[1]["exposures"]["table"], 0, 0
    for shot, gain, row in zip(shots(), gains, rows, strict=True):
        clean = torch.from_numpy(shot.rgb()) / 255 * 0.75
        exposed = clean * torch.from_numpy(gain)
        before += (clean - exposed).square().sum()
        grid = (row[:, :1] + row[:, 1:]).view(12, 8, 16, 16)
        after += (apply_grid(grid, clean) - exposed).square().sum()
    assert after < 0.5 * before
    scores = evaluate(run)
    assert scores["cc_psnr_d1"] > scores["psnr_d1"] + 2 > GOOD


@pytest.mark.parametrize(
    ("choice", "colour"),
    [("white", (1, 1, 1)), ("black", (0, 0, 0)), ("random", (0.149, 0.1647, 0.2157))],
)
def test_background_choices(choice, colour, tmp_path):
    run = train(CAPTURES["RGBA"](tmp_path / "data"), tmp_path, model__background_color=choice)
    assert load_run(run).background == colour
    assert true_psnr(run) > GOOD - 1


@pytest.mark.parametrize("method", ["mip-splatting", "analytic-splatting", "aaa-gaussians"])
def test_each_method_grows_from_a_tiny_cache_up_to_the_cap(method, plain, tmp_path):
    flags = {"data__cache_gigabytes": 2e-5, "model__max_gaussians": 1700}
    run = train(plain, tmp_path, method, steps=400, **flags)
    scene = load_run(run).scene
    assert scene.method.name == method.split("-")[0]
    assert 1500 < len(scene) <= 1700
    assert true_psnr(run) > GOOD - 1


def test_sampling_rates_follow_the_finest_level_trained_on(plain, plain_run, tmp_path):
    run = train(plain, tmp_path, steps=30, data__train_downscales=(4, 2), model__num_downscales=1)
    rates = [load_run(each).scene.sampling_rates.median() for each in (plain_run, run)]
    assert rates[0] / rates[1] == pytest.approx(2, rel=0.03)
    assert last_state(run)[1]["cameras"]["sizes"][0].tolist() == [24, 24]
