"""Runs that earlier releases wrote. The files in stored/ are never made again."""

import shutil
from pathlib import Path

import pytest
from runs import evaluate, last_state, train


def test_a_format_1_run_scores_as_it_did_and_trains_on(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plain").symlink_to(plain)
    run = Path("outputs/plain/mip-splatting/run")
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", run)
    scores = evaluate(run)
    assert scores["gaussian_count"] == 60
    assert scores["psnr_d1"] == pytest.approx(15.698, abs=0.005)

    longer = train(plain, tmp_path / "longer", steps=50, recipe={}, load_dir=run)
    fitter = last_state(longer)[1]["fitter"]
    assert fitter["steps_done"] == 50 and len(fitter["parameters"]["statistics"]) == 60
