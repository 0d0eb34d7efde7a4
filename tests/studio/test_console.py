"""What ns-train prints."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import fields
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from nerfstudio.scripts import eval as ns_eval
from nerfstudio.scripts.viewer import run_viewer
from PIL import Image
from runs import evaluate, train, typed

from aa_gaussians import Recipe
from aa_gaussians.captures.thumbnails import thumbnail
from aa_gaussians.runs import forecast
from aa_gaussians.runs.folder import find_checkpoint
from aa_gaussians.runs.forecast import seconds_left
from aa_gaussians.studio.compat.plain_errors import print_input_faults_plainly
from aa_gaussians.studio.report import TrainingProgress


def test_the_log_opens_with_the_capture_and_ends_with_scores_and_commands(plain, tmp_path, capsys):
    run = train(plain, tmp_path / "my runs", steps=2, model__color_corrected_metrics=True)
    lines = [line for line in capsys.readouterr().out.splitlines() if "--data alias" not in line]
    ours = next(index for index, line in enumerate(lines) if "Capture: " in line)
    assert ours <= 1 and any("cc_psnr" in line for line in lines)  # after nerfstudio's one remark
    view, export = (shlex.split(line.partition(":")[2]) for line in lines[-2:])
    assert view == ["ns-viewer", "--load-config", str(run / "config.yml")]
    assert export == ["aa-gaussians", "export", str(run), "scene.ply"]


def test_help_says_what_the_strategy_and_each_rate_will_be(capsys):
    with pytest.raises(SystemExit):
        typed("mip-splatting --help")
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    entries = dict(re.findall(r"--pipeline\.model\.([\w-]+) (.*?)(?= --pipeline|$)", text))
    assert {"strategy", "means-lr", "opacity-lr"} <= entries.keys()
    assert [name for name, entry in entries.items() if "default: None" in entry] == ["init-from"]
    (rate,) = (each.metadata["default"] for each in fields(Recipe) if each.name == "opacity_lr")
    assert f"(default: {rate.ours}" in entries["opacity-lr"]


def test_ns_eval_shows_the_quick_scores_before_it_loads_lpips(plain_run, monkeypatch, capsys):
    printed = []

    def load_lpips(*_):
        printed.append(capsys.readouterr().out)
        return lambda image, truth: 0.125

    monkeypatch.setenv("AA_GAUSSIANS_LPIPS", "vgg")
    monkeypatch.setattr("aa_gaussians.studio.pipeline.Lpips", load_lpips)
    scores = evaluate(plain_run)
    assert f"{scores['psnr_d1']:.2f}" in printed[0] and "LPIPS" not in printed[0]
    assert scores["lpips_d1"] == 0.125 and "0.1250" in capsys.readouterr().out


@pytest.mark.parametrize("command", [ns_eval, run_viewer])
@pytest.mark.parametrize("fault", ["does not exist", "cut short"])
def test_a_moved_dataset_or_a_cut_checkpoint_ends_in_one_line(
    command, fault, plain, tmp_path, monkeypatch, capsys
):
    data = shutil.copytree(plain, tmp_path / "data")
    run = train(data, tmp_path / "outputs", steps=1)
    if fault == "cut short":
        os.truncate(find_checkpoint(run), 5000)
    else:
        data.rename(tmp_path / "moved")
    monkeypatch.setattr(sys, "argv", ["ns-command", f"--load-config={run}/config.yml"])
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    print_input_faults_plainly.cache_clear()
    with pytest.raises(ValueError) as raised:
        command.entrypoint()
    capsys.readouterr()
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert re.fullmatch(f"Error: .*{fault}.*\n", capsys.readouterr().err)


def test_the_time_left_allows_for_the_growth_to_come():
    assert seconds_left(lambda step: (1e4, 1e3), 100, 1100, 0.02) == pytest.approx(20)

    def four_times_from_halfway(step):
        return (4e4, 4e3) if step >= 600 else (1e4, 1e3)

    # A millisecond of each step does not grow.
    assert seconds_left(four_times_from_halfway, 100, 1100, 0.021) == pytest.approx(51)
    assert seconds_left(four_times_from_halfway, 1100, 1100, 0.08) == 0


@pytest.mark.parametrize(
    ("cached", "complete", "left"), [(10, True, 45.0), (10, False, 9.0), (4, False, 45.0)]
)
def test_waiting_for_photos_counts_only_if_it_will_go_on(cached, complete, left, monkeypatch):
    """Each step takes 50 ms, of which 10 are work."""
    clocks = {"perf_counter": count(0, 0.05).__next__, "thread_time": count(0, 0.01).__next__}
    monkeypatch.setattr(forecast, "time", SimpleNamespace(**clocks))
    loop = SimpleNamespace(
        images=SimpleNamespace(capacity=cached, complete=complete),
        fitter=SimpleNamespace(steps_done=0),
        work=lambda step: (1e4, 1e3),
        total_steps=1000,
    )
    pace = forecast.Pace(loop, views=10)
    for loop.fitter.steps_done in range(1, 101):
        pace.start_step()
        pace.end_step()
    assert pace.read() == pytest.approx((0.05, left))


def test_a_long_run_says_once_how_long_it_and_a_short_one_take(capsys):
    with TrainingProgress(0, 30_000, enabled=True) as progress:
        for done in (50, 100):
            progress.update(done, 0.1, 1000, seconds=0.02, left=1799)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "take" in line)
    assert re.search(r"30 minutes\..*--max-num-iterations 3000.* 3 minutes", line)


@pytest.mark.parametrize("turned", [False, True])
def test_a_thumbnail_is_the_photo_as_its_camera_sees_it(turned, tmp_path):
    pixels = np.zeros((900, 1600, 3), np.uint8)
    pixels[:, :800, 0] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn clockwise, so the left half is on top
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    small = thumbnail(SimpleNamespace(path=tmp_path / "a.jpg", turned=turned))
    assert small.shape == ((200, 113, 4) if turned else (113, 200, 4))
    assert (small[10, -10, 0] > 200) == turned and small[10, 10, 0] > 200
