import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from aa_gaussians import Gaussians, render
from aa_gaussians.cli import main
from aa_gaussians.demo.scene import orbit, surface_points, trace


def test_the_demo_leaves_a_scene_scores_and_a_picture(tmp_path):
    main(["demo", "--output-dir", str(tmp_path), "--steps", "400", "--size", "96"])
    scores = json.loads((tmp_path / "demo-scores.json").read_text())
    assert scores["mip"]["psnr_d8"] > scores["classic"]["psnr_d8"] + 5
    camera = orbit(4, 96, phase=0.5)[2]
    image, rgba = (
        render(Gaussians.load(tmp_path / "demo.ply"), camera, background=(1, 1, 1)),
        trace(camera),
    )
    truth = 1 + (rgba[..., :3] - 1) * rgba[..., 3:]
    psnr = -10 * (image.rgb - truth).square().mean().log10()
    assert psnr > 18 and psnr == pytest.approx(scores["mip"]["psnr_d1"], abs=1.5)
    assert np.asarray(Image.open(tmp_path / "demo.png")).std() > 40


def test_seed_points_lie_on_what_the_cameras_see():
    points, camera = surface_points(500)[0], orbit(5, 200)[3]
    assert points.shape == (500, 3) and points.abs().max() <= 1
    pixels = (points @ camera.viewmat[:3, :3].T + camera.viewmat[:3, 3]) @ camera.K.T
    x, y = (pixels[:, :2] / pixels[:, 2:]).long().T
    assert (trace(camera)[y, x, 3] > 0).float().mean() > 0.98


def test_given_rays_trace_the_same_image():
    camera = orbit(1, (40, 30))[0]
    difference = trace(camera)[..., 3] - trace(camera, rays=camera.rays())[..., 3]
    assert torch.mean(difference.abs()) < 1e-3


def test_help_imports_neither_nerfstudio_nor_viser():
    command = [sys.executable, "-X", "importtime", "-m", "aa_gaussians.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("demo", "check", "view", "export"))
    assert "nerfstudio" not in result.stderr and "viser" not in result.stderr


def test_a_command_that_has_loaded_triton_ends_quietly():
    pytest.importorskip("triton")
    command = [sys.executable, "-c", "import triton; from aa_gaussians.cli import main; main()"]
    result = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    assert "leaked" not in result.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["view", "absent.ply"], "absent.ply"),
        (["export", "absent", "a.ply"], "absent does not exist"),
        (["demo", "--size", "100"], "multiple of 8"),
    ],
)
def test_mistakes_end_in_one_line(args, cause):
    with pytest.raises(SystemExit, match=f"^aa-gaussians: .*{cause}"):
        main(args)
