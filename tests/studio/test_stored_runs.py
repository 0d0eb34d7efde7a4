"""Runs that earlier releases wrote. The files in stored/ are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import evaluate, last_state, resume, train, typed

from aa_gaussians import Camera, Gaussians, render
from aa_gaussians.runs.checkpoint import load_run

RELEASED = Path(__file__).with_name("stored") / "0.1.0"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture
def outputs(tmp_path, monkeypatch):
    """A copy of the released runs beside their captures, which is the working directory."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "scenes"))
    return Path("outputs")


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_released_run_scores_as_it_did(name, outputs):
    scores = evaluate(outputs / name)
    for key, value in EXPECTED["runs"][name].items():
        assert scores[key] == pytest.approx(value, abs=0.01 if "psnr" in key else 5e-4), key


@pytest.mark.parametrize("name", [name for name in EXPECTED["runs"] if name.endswith("stopped")])
def test_a_released_run_resumes_and_ends_as_well_as_it_would_have(name, outputs):
    resume(outputs / name)
    assert load_run(outputs / name).step == 149
    unbroken = EXPECTED["runs"][name.replace("stopped", "finished")]
    assert evaluate(outputs / name)["psnr_d1"] > unbroken["psnr_d1"] - 0.3


def test_the_command_that_began_a_released_run_still_continues_it(outputs):
    flags = "max-gaussians=100 reset-opacity=False means-lr=0.002 colour-lr=0.05 opacity-lr=0.1"
    flags += " rotation-lr=0.02 scale-lr=0.05"
    typed(
        "analytic-splatting --data colmap --timestamp stopped --vis tensorboard "
        "--max-num-iterations 150 --pipeline.as-published True "
        + " ".join(f"--pipeline.model.{flag}" for flag in flags.split())
    )
    assert load_run(outputs / "colmap/analytic-splatting/stopped").step == 149


@pytest.mark.parametrize("name", EXPECTED["exports"])
def test_a_released_export_is_drawn_as_it_was(name):
    scene, expected = Gaussians.load(RELEASED / "exports" / name), EXPECTED["exports"][name]
    assert (len(scene), scene.method.name) == (expected["count"], expected["method"])
    camera = Camera(torch.tensor(expected["viewmat"]), torch.tensor(expected["K"]), 48, 48)
    image = render(scene, camera, background=(0.5, 0.5, 0.5)).rgb.clamp(0, 1).numpy() * 255
    assert np.abs(image - np.array(Image.open(RELEASED / "exports" / f"{name}.png"))).max() < 1.5


def test_a_format_1_run_scores_as_it_did_and_trains_on(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plain").symlink_to(plain)
    run = Path("outputs/plain/mip-splatting/run")
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", run)
    scores = evaluate(run)
    assert scores["gaussian_count"] == 60
    assert scores["psnr_d1"] == pytest.approx(15.698, abs=0.005)

    longer = train(plain, tmp_path / "longer", steps=50, load_dir=run)
    fitter = last_state(longer)[1]["fitter"]
    assert fitter["steps_done"] == 50 and len(fitter["parameters"]["statistics"]) == 60
