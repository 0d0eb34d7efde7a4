"""benchmarks/gpu.sh, rehearsed on the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gsplat
import pytest
import torch

from aa_gaussians import render
from aa_gaussians.check import awkward_camera, psnr, random_scene
from aa_gaussians.gsplat import rasterization

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gpu.sh is for Linux")


def rehearse(folder, *options, **variables):
    """Each part's result, and the report. No package can be fetched."""
    path = [folder / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    command = [BENCHMARKS / "gpu.sh", "--rehearse", "--out", folder, "--wheels", folder, *options]
    environment = os.environ | {"PATH": os.pathsep.join(map(str, path)), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    report = (folder / "report.md").read_text()
    assert report in result.stdout and result.returncode == ("Verdict: PASS" not in report)
    return dict(re.findall(r"^\| \[(\S+)\]\S+ \| (.*) \|$", report, re.M)), report


def test_a_gsplat_that_does_not_build_costs_only_its_own_table(tmp_path):
    (tmp_path / "gsplat.py").write_text("raise ImportError('it does not build')")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    results, report = rehearse(tmp_path, "--seconds", "3000", PYTHONPATH=path)
    failed = {name: result for name, result in results.items() if not result.startswith("passed")}
    assert failed.keys() == {"gsplat-build", "beside-gsplat"}, failed
    assert "it does not build" in failed["gsplat-build"] and "Verdict: FAIL" in report
    tables = re.findall(r"^## (\S+)\n\n\|.*\n\| ---.*\n\|", report, re.M)
    assert tables == ["training", "speed", "kernels", "methods", "sizes", "waits"]


@pytest.mark.parametrize(("python", "verdict"), [("true", "PASS"), ("exec sleep 600", "FAIL")])
def test_there_is_a_verdict_even_if_everything_hangs(tmp_path, python, verdict):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").write_text(f"#!/bin/sh\n{python}\n")
    (tmp_path / "bin/python3").chmod(0o755)
    results, report = rehearse(tmp_path, "--seconds", "600" if verdict == "PASS" else "2")
    assert f"Verdict: {verdict}" in report
    assert results["waits"].startswith("passed" if verdict == "PASS" else "not run: no time")


def test_the_gsplat_peer_draws_our_image_and_trains_one_model(monkeypatch):
    """Through our own `rasterization`, which takes the same call, as gsplat needs a GPU."""
    monkeypatch.setattr(gsplat, "rasterization", rasterization)
    monkeypatch.syspath_prepend(BENCHMARKS)
    peer = __import__("peers").Peer.load("gsplat")
    scene, camera = random_scene(100, 0), awkward_camera()
    target = torch.zeros(38, 53, 3, dtype=torch.uint8)
    (frame, _), (_, step) = (peer.prepare(scene, camera, target) for _ in range(2))
    before = frame()
    assert psnr(before, render(scene, camera, peer.method).rgb) > 60
    step()
    assert frame().sum() < before.sum()
