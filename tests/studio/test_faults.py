"""Stops, kills, full disks and bad numbers lose nothing."""

import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path
from unittest.mock import MagicMock

import captures
import pytest
import runs
import torch
from nerfstudio.utils.eval_utils import eval_setup
from runs import assert_same, evaluate, last_state, train

from aa_gaussians.runs import checkpoint, stopping
from aa_gaussians.runs.checkpoint import CheckpointError, load_run

EVERYTHING = {
    "data__train_downscales": (1, 2),
    "model__background_color": "random",
    "model__camera_optimizer__mode": "SO3xR3",
    "model__use_bilateral_grid": True,
    "machine__seed": 7,
}


@pytest.mark.parametrize(
    ("method", "number", "flags"),
    [("mip-splatting", signal.SIGINT, EVERYTHING), ("aaa-gaussians", signal.SIGTERM, {})],
)
def test_a_stopped_run_resumes_as_the_same_run(method, number, flags, plain, after_step, tmp_path):
    unbroken = train(plain, tmp_path / "unbroken", method, **flags)
    after_step(47, lambda fit: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stopped:
        train(plain, tmp_path / "stopped", method, **flags)
    assert stopped.value.code == 128 + number
    first = tmp_path / "stopped/plain" / method / "run"
    assert last_state(first)[0] == 46
    # Neither the flags nor the total are repeated.
    resumed = train(plain, tmp_path / "resumed", method, None, load_dir=first / "nerfstudio_models")
    assert last_state(resumed)[0] == 199
    assert len(load_run(resumed).scene) != len(load_run(first).scene)  # it densified again
    assert_same(last_state(resumed)[1], last_state(unbroken)[1])


def test_twenty_kills_always_leave_a_checkpoint_that_loads(plain, plain_run, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nerfstudio.scripts.train"])
    run, moments, during_a_save = tmp_path / "plain/mip-splatting/run", random.Random(0), 0
    partial, step = run / ".nerfstudio_models.partial", -1
    for kill in range(20):
        partial.unlink(missing_ok=True)
        flags = {"steps_per_save": 1}
        process = context.Process(target=runs.train, args=(plain, tmp_path), kwargs=flags)
        process.start()
        while not any(int(path.stem[5:]) > step for path in run.glob("*/*.ckpt")):
            assert process.is_alive()
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.01))
        while kill % 3 == 0 and not partial.exists():
            assert process.is_alive()
        process.kill()
        process.join()
        during_a_save += partial.exists()
        assert all(path.suffix == ".ckpt" for path in (run / "nerfstudio_models").iterdir())
        trained = load_run(run)
        assert trained.step > step and trained.scene.means.isfinite().all()
        step = trained.step
    assert during_a_save >= 3
    assert_same(last_state(train(plain, tmp_path))[1], last_state(plain_run)[1])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_keeps_the_last_checkpoint(plain, after_step, tmp_path, capsys):
    run = tmp_path / "plain/mip-splatting/run"
    for step in (20, 30):
        after_step(step, lambda fit: (run / ".nerfstudio_models.partial").symlink_to("/dev/full"))
    with pytest.raises(SystemExit, match=r"029.ckpt could not be written: .*No space left"):
        train(plain, tmp_path, steps=30, steps_per_save=10)
    assert "Training goes on" in capsys.readouterr().out
    assert load_run(run).step == 9 and evaluate(run)["psnr"] > 10


def test_a_run_resumed_with_a_lower_cap_keeps_to_it(plain, plain_run, tmp_path):
    run = train(plain, tmp_path, steps=210, load_dir=plain_run, model__max_gaussians=1000)
    assert len(load_run(run).scene) <= 1000 < len(load_run(plain_run).scene)


def test_a_failing_viewer_does_not_end_the_run(plain, monkeypatch, tmp_path):
    monkeypatch.setattr("nerfstudio.engine.trainer.ViewerState", viewer := MagicMock())
    viewer.return_value.update_scene.side_effect = KeyError("a browser left")
    assert load_run(train(plain, tmp_path, steps=3, vis="viewer")).step == 2
    assert viewer.return_value.update_scene.call_count == 4  # and once before them


def test_an_unreadable_photo_stops_the_run_with_its_progress_saved(plain, after_step, tmp_path):
    data = Path(shutil.copytree(plain, tmp_path / "data"))
    after_step(25, lambda fit: (data / "images/004.png").write_bytes(b"gone"))
    with pytest.raises(SystemExit, match=r"004.png cannot be read"):
        train(data, tmp_path, data__cache_gigabytes=0)
    assert load_run(tmp_path / "data/mip-splatting/run").step >= 24


def _raise(error):
    def fail(loop):
        raise error

    return fail


@pytest.mark.parametrize(
    ("action", "ending", "message"),
    [
        (lambda loop: signal.raise_signal(signal.SIGHUP), SystemExit, "129"),
        (lambda loop: signal.raise_signal(signal.SIGUSR1), SystemExit, "138"),
        (_raise(torch.OutOfMemoryError("CUDA")), SystemExit, "out of memory.*\n.*max-gaussians"),
        (_raise(BrokenPipeError()), BrokenPipeError, None),
        (_raise(KeyError("a bug")), KeyError, "a bug"),
    ],
)
def test_a_hang_up_or_any_error_saves_first(
    action, ending, message, plain, after_step, tmp_path, capsys
):
    after_step(7, action)
    with pytest.raises(ending, match=message):
        train(plain, tmp_path)
    assert load_run(tmp_path / "plain/mip-splatting/run").step == 6
    assert "ns-train mip-splatting --load-config" in capsys.readouterr().out


def test_a_ctrl_c_that_arrives_twice_saves_and_a_later_one_does_not_wait(monkeypatch):
    clock, requests = MagicMock(), []
    monkeypatch.setattr(stopping, "time", clock)
    with stopping.stopping_on_signals(requests.append):
        for clock.monotonic.return_value in (100.0, 100.01):
            signal.raise_signal(signal.SIGINT)
        clock.monotonic.return_value = 102.0
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert requests == [signal.SIGINT]


def test_under_nohup_a_hang_up_is_ignored(plain, after_step, tmp_path):
    after_step(3, lambda loop: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert load_run(train(plain, tmp_path, steps=6)).step == 5
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_an_unreadable_eval_photo_stops_the_run_with_its_progress_saved(plain, plain_run, tmp_path):
    data = Path(shutil.copytree(plain, tmp_path / "data"))
    capture = eval_setup(plain_run / "config.yml")[1].datamanager.capture
    photo = data / "images" / capture.evaluation[0].path.name
    photo.write_bytes(photo.read_bytes()[:200])
    with pytest.raises(SystemExit, match=rf"{photo.name} cannot be read"):
        train(data, tmp_path, steps_per_eval_image=10)
    assert load_run(tmp_path / "data/mip-splatting/run").step == 9


def _poison(count):
    def poison(fit):
        fit.fitter.scene().means[:count] = float("nan")
        assert not fit.fitter.finite()

    return poison


def test_a_few_non_finite_gaussians_are_removed_and_reported(plain, after_step, tmp_path, capsys):
    after_step(20, _poison(3))
    run = train(plain, tmp_path, steps=30, steps_per_save=10)
    assert "Removed 3 Gaussians with non-finite values" in capsys.readouterr().out
    assert all(tensor.isfinite().all() for tensor in load_run(run).scene.tensors().values())


def test_a_ruined_scene_is_not_saved_over_a_good_one(plain, after_step, tmp_path):
    after_step(20, _poison(10**6))
    with pytest.raises(SystemExit, match=r"not finite at step 19.*009.ckpt holds the last good"):
        train(plain, tmp_path, steps=30, steps_per_save=10)
    assert load_run(tmp_path / "plain/mip-splatting/run").scene.means.isfinite().all()


def test_a_non_finite_loss_is_reported_and_does_no_harm(plain, after_step, tmp_path, capsys):
    def bad_background(fit):
        fit.background = (float("nan"),) * 3

    def mend(fit):
        fit.background = (0.0, 0.0, 0.0)

    after_step(10, bad_background)
    after_step(12, mend)
    run = train(plain, tmp_path)
    assert "The loss was not finite in 2 of the steps" in capsys.readouterr().out
    assert runs.true_psnr(run) > runs.GOOD


class _RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bad_checkpoints_are_refused_and_run_no_code(plain, plain_run, tmp_path):
    good = checkpoint.checkpoints_in(plain_run / "nerfstudio_models")[0]
    path, marker = tmp_path / "step-000000001.ckpt", tmp_path / "ran"
    contents = {
        "more than tensors and plain values": {"step": 1, "pipeline": _RunsCode(marker)},
        "has format version 99; this aa-gaussians reads 1 to 2": {
            "pipeline": {"format_version": 99}
        },
        "was not written by aa-gaussians": {"step": 1, "pipeline": {"_model.means": torch.ones(3)}},
    }
    for message, content in contents.items():
        torch.save(content, path)
        with pytest.raises(SystemExit, match=message):
            train(plain, tmp_path, load_checkpoint=path)
    path.write_bytes(good.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match="cannot be read as a checkpoint"):
        load_run(path)
    assert not marker.exists()


def test_a_run_is_not_overwritten_or_resumed_on_other_data(plain, plain_run, tmp_path):
    config = (plain_run / "config.yml").read_bytes()
    with pytest.raises(
        SystemExit, match="already holds a run, with --max-num-iterations 200 and not 5"
    ):
        train(plain, plain_run.parents[2], steps=5)
    assert (plain_run / "config.yml").read_bytes() == config
    other = captures.write_transforms(tmp_path / "other", captures.shots()[:12])
    with pytest.raises(SystemExit, match="trained on other cameras"):
        train(other, tmp_path, load_dir=plain_run)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data__train_downscales": (0,)}, "train_downscales must be whole numbers from 1"),
        ({"data__train_downscales": (64,)}, "no pixels left at level 64"),
        ({"model__subpixels": 0}, "subpixels must be 1 or more"),
        ({"model__filter_2d": -1.0}, "filter_2d must be a variance"),
        ({"max_num_iterations": 0}, "max_num_iterations must be 1 or more"),
        ({"machine__num_machines": 2}, "several machines need --machine.dist-url"),
    ],
)
def test_a_bad_flag_is_named(flags, message, plain, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train(plain, tmp_path, **flags)
    assert not any(tmp_path.iterdir())
