"""The first meeting with a GPU, with the emulator in the place of the card."""

import pytest
import torch
from emulator.counts import fresh_counts, no_sabotage
from emulator.second_device import pretend_gpus

from aa_gaussians import check, render
from aa_gaussians.check import awkward_camera, random_scene
from aa_gaussians.native import backend, first_use, trial

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))


@pytest.fixture
def sabotage(emulator):
    yield no_sabotage(emulator)
    no_sabotage(emulator)


def test_every_back_end_agrees_with_room_to_spare(device):
    module = backend.module_for(device)
    errors = first_use.differences(module, device)
    assert {name.split(":")[0] for name in errors} >= set(module.POLICIES)
    assert all(error < first_use.MOST_DIFFERENCE / 10 for error in errors.values()), errors


def test_a_build_is_checked_once_on_a_card(emulator):
    counts = fresh_counts(emulator)
    with pretend_gpus(emulator):
        assert backend.default_device().type == "cuda"
    assert counts.launches > 50
    counts = fresh_counts(emulator)
    with pretend_gpus(emulator):
        backend.default_device()
    assert counts.launches == 0


def test_a_wrong_kernel_stops_every_use_with_a_report(emulator, sabotage, capsys):
    sabotage.atomics_overwrite = True
    with pretend_gpus(emulator):
        with pytest.raises(backend.FaultyKernels) as report:
            backend.default_device()
        with pytest.raises(backend.FaultyKernels):
            render(random_scene(5, 0).to("cuda"), awkward_camera())
        with pytest.raises(SystemExit):
            check.check()
    for part in ("Pretend GPU", "mip: gradient of means: off by", "CUDA_VISIBLE_DEVICES"):
        assert part in str(report.value)
    assert "mip: colour" not in str(report.value)
    assert "Verdict: FAIL" in capsys.readouterr().out


def test_no_kernel_can_lose_a_block_unnoticed(emulator, sabotage, monkeypatch):
    only_mip = {"mip": (check.Method(), awkward_camera(36, 22))}
    monkeypatch.setattr(trial, "_one_case_for_each_policy", lambda _: only_mip)
    first_use.differences(emulator, CPU)  # learns how much room a frame takes
    counts, stages = fresh_counts(emulator), {}
    with backend.observing(lambda stage: stages.setdefault(counts.launches, stage)):
        trial.trial(emulator, CPU)
    # Without a block, the sort leaves wild indices. A GPU reports those, and the host would crash.
    sorting = {last - back for last, stage in stages.items() if stage == "sort" for back in (1, 2)}
    launches, missed = set(range(1, counts.launches + 1)) - sorting, []
    for launch in launches:
        fresh_counts(emulator)
        sabotage.launch_without_a_block = launch
        errors = first_use.differences(emulator, CPU)
        if all(error <= first_use.MOST_DIFFERENCE for error in errors.values()):
            missed.append(launch)
    assert len(launches) > 15 and not missed


def test_an_unusable_gpu_fails_the_check_and_is_not_measured_as_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(backend, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SystemExit):
        check.check()
    assert "CUDA: FAIL: this machine has a GPU, but this build of torch" in capsys.readouterr().out
    for kind in (None, "cuda"):
        with pytest.raises(SystemExit, match="GPU cannot be used: this build of torch has no CUDA"):
            backend.device_to_measure(kind)
    assert backend.device_to_measure("cpu") == CPU


def test_a_gpu_that_the_user_hid_is_no_fault(monkeypatch):
    monkeypatch.setattr(backend, "_DRIVER_FILES", [__file__])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert backend.has_nvidia_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not backend.has_nvidia_gpu()
