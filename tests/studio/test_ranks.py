import json
import signal
import subprocess
import time

import torch
from runs import command, last_state, one_thread, train, true_psnr

from aa_gaussians.runs.checkpoint import load_run
from aa_gaussians.training.distributed import Ranks


def test_two_processes_stay_identical_through_a_resume_and_score_as_one(plain, tmp_path):
    """Every save compares the ranks' Gaussians, and ends the run if they differ."""
    run = tmp_path / "two/plain/mip-splatting/run"
    flags = "--machine.num-devices 2 --machine.device-type cpu --vis tensorboard --timestamp run"
    flags += " --max-num-iterations 600 --steps-per-save 10"
    arguments = ["mip-splatting", "--data", plain, "--output-dir", tmp_path / "two", *flags.split()]
    with subprocess.Popen(command("ns-train", *arguments), env=one_thread()) as process:
        while not any(run.glob("*/*.ckpt")):
            assert process.poll() is None
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    stopped = load_run(run)
    assert stopped.step < 300

    train(plain, tmp_path / "two", steps=600, steps_per_save=10, machine__num_devices=2)
    assert last_state(run)[0] == 599 and len(load_run(run).scene) > len(stopped.scene)
    assert json.loads((run / "scores.json").read_text())["psnr"] > 20
    two, one = true_psnr(run), true_psnr(train(plain, tmp_path / "one", steps=1200))
    assert two > one - 0.3


def test_ranks_that_differ_in_one_bit_are_told_apart():
    mine = torch.rand(1000, 3, generator=torch.Generator().manual_seed(0))

    def agree_with(theirs):
        class Pair(Ranks):
            def sum(self, tensor):
                tensor[1] = torch.tensor([len(theirs), theirs.view(torch.int32).sum()])

        return Pair(0, 2).identical([mine])

    other = mine.clone()
    assert agree_with(other)
    other[5, 1] = other[5, 1].nextafter(torch.tensor(2.0))
    assert not agree_with(other)
