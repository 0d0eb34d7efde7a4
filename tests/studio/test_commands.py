"""nerfstudio's own commands, unmodified, on our runs."""

import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request

import captures
import numpy as np
import psutil
import pytest
from nerfstudio.scripts import render as ns_render
from nerfstudio.scripts.exporter import ExportCameraPoses
from PIL import Image
from runs import command, last_state, one_thread, train

from aa_gaussians import Gaussians
from aa_gaussians.runs.checkpoint import load_run


def run_command(*arguments, cwd):
    done = subprocess.run(
        command(*arguments),
        cwd=cwd,
        env=one_thread(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "FutureWarning" not in done.stderr, "the install did not bring aa-gaussians.pth"
    assert "leaked" not in done.stderr
    return done.stdout


def listening(process):
    connections = psutil.Process(process.pid).net_connections()
    return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]


def test_train_eval_render_export_and_view(tmp_path):
    data = captures.write_colmap(tmp_path / "my [scene]", captures.shots(), ".bin")
    (data / "images/005.png").unlink()
    files = sorted(data.rglob("*"))
    log = run_command(
        "ns-train", "mip-splatting", "--max-num-iterations", 200,
        "--pipeline.datamanager.eval-downscales", 1, 2, "--pipeline.model.max-gaussians", 3000,
        "--pipeline.model.learn-exposure", False,  # or ns-eval's images differ from ns-render's
        "colmap", "--data", data.name, "--colmap-path", "sparse/0", cwd=tmp_path,
    )  # fmt: skip
    assert re.search(r"Device: (CPU|NVIDIA)", log) and "http://127.0.0.1:" in log
    assert f"Skipped 1 listed frames that are missing, such as {data}/images/005.png" in log
    assert sorted(data.rglob("*")) == files
    (config,) = tmp_path.glob("outputs/*/mip-splatting/*/config.yml")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()

    run_command("ns-eval", "--load-config", config, cwd=elsewhere)
    results = json.loads((elsewhere / "output.json").read_text())["results"]
    assert results["psnr_d2"] > results["psnr_d1"] > 21 and "psnr_d4" not in results

    arguments = "--image-format", "png", "--rendered-output-names", "rgb"
    run_command("ns-render", "dataset", "--load-config", config, *arguments, cwd=elsewhere)
    psnrs = []
    for path in (elsewhere / "renders/test/rgb").iterdir():
        error = (
            np.array(Image.open(path)) / 255
            - np.array(Image.open(data / "images" / path.name)) / 255
        )
        psnrs.append(-10 * np.log10(np.square(error).mean()))
    assert len(psnrs) == 3 and np.mean(psnrs) == pytest.approx(results["psnr_d1"], abs=0.05)

    arguments = command("ns-viewer", "--load-config", config)
    with subprocess.Popen(arguments, env=one_thread(), stdout=subprocess.PIPE, text=True) as viewer:
        try:
            while not listening(viewer):
                assert viewer.poll() is None
                time.sleep(0.1)
            (address,) = listening(viewer)
            assert address.ip == "127.0.0.1"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"<html" in direct.open(f"http://127.0.0.1:{address.port}").read()
        finally:
            viewer.terminate()

    shutil.rmtree(data)
    arguments = "--load-config", config, "--output-dir", "export"
    run_command("ns-export", "gaussian-splat", *arguments, cwd=elsewhere)
    exported, trained = Gaussians.load(elsewhere / "export/splat.ply"), load_run(config).scene
    assert 0.9 * len(trained) < len(exported) <= len(trained) and exported.method.name == "mip"


def test_splatfacto_still_works_and_our_specs_import_nothing_slow(tmp_path):
    script = """
import atexit, sys
from nerfstudio.scripts.train import entrypoint
atexit.register(lambda: print("loaded:", list({"torchmetrics", "open3d"} & set(sys.modules))))
entrypoint()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "splatfacto", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--pipeline.model.cull-alpha-thresh" in done.stdout and "loaded: []" in done.stdout


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ns-render spiral asks for ffmpeg")
def test_a_spiral_renders(plain_run, tmp_path):
    options = {"output_format": "images", "seconds": 1.0, "frame_rate": 3}
    ns_render.SpiralRender(plain_run / "config.yml", tmp_path / "spiral", **options).main()
    frames = [np.array(Image.open(path)) for path in sorted((tmp_path / "spiral").iterdir())]
    assert len(frames) == 3 and frames[0].std() > 20 and not np.array_equal(frames[0], frames[1])


def test_exported_cameras_are_the_refined_ones(plain, plain_run, tmp_path):
    run = train(plain, tmp_path, steps=40, model__camera_optimizer__mode="SO3xR3")
    positions = []
    for each in (plain_run, run):
        ExportCameraPoses(each / "config.yml", tmp_path / "poses").main()
        frames = json.loads((tmp_path / "poses/transforms_train.json").read_text())
        positions.append(np.array([frame["transform"] for frame in frames])[..., 3])
    shifts = last_state(run)[1]["poses"]["table"][:, :3].numpy()
    assert np.abs(shifts).max() > 1e-4
    assert np.allclose(positions[1] - positions[0], shifts, atol=1e-6)
