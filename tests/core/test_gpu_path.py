"""What can be shown of the CUDA path without a GPU."""

import ctypes
import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from aa_gaussians import Method, check
from aa_gaussians.check import awkward_camera, random_scene
from aa_gaussians.native import backend
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.recipe import Recipe


@pytest.mark.parametrize(("fault", "noticed"), [(0, True), (1, True), (2, True), (3, False)])
def test_the_emulator_notices_faults(emulator, fault, noticed):
    notices = ctypes.CDLL(emulator.__file__).emulator_notices
    notices.restype = ctypes.c_bool
    assert notices(fault) == noticed


@pytest.mark.parametrize(("name", "library_calls"), [("mip", 3), ("aaa", 2)])
def test_a_step_is_seven_kernels_and_waits_once_at_its_end(emulator, name, library_calls):
    get_counts = ctypes.CDLL(emulator.__file__).emulator_counts
    get_counts.restype = ctypes.POINTER(ctypes.c_long * 4)
    counts = get_counts().contents
    camera, target = awkward_camera(), torch.zeros(38, 53, 3)
    waits_so_far = []
    with backend.using(emulator):
        fitter = Fitter(random_scene(50, 0), [camera], Method(name), Recipe.fine_tune(), 100)
        fitter.step(camera, target, (0, 0, 0))
        counts[:] = [0] * 4
        with backend.observing(lambda stage: waits_so_far.append(counts[3])):
            fitter.step(camera, target, (0, 0, 0))
    assert counts[:] == [7, library_calls, 4, 1]
    assert waits_so_far == [0] * 8


def test_a_step_that_outgrows_its_buffers_is_applied_once(emulator, monkeypatch):
    monkeypatch.setattr("aa_gaussians.native.rasterizer._MOST_IDLE", 0)
    idle = {(emulator, torch.device("cpu")): []}
    monkeypatch.setattr("aa_gaussians.native.rasterizer._idle", idle)
    camera, stages = awkward_camera(64, 48), []
    with backend.using(emulator), backend.observing(stages.append):
        scene = random_scene(300, 0, size=0.3)
        fitter = Fitter(scene, [camera], Method(), Recipe.fine_tune(), 100)
        rate = fitter.optimizer_settings()["rates"][0] * 0.1
        fitter.step(camera, torch.zeros(48, 64, 3), (0, 0, 0))
    assert stages.count("project backward") == 2
    assert fitter.state_dict()["parameters"]["statistics"][:, 2].max() == 1
    assert (fitter.scene().means - scene.means).abs().max() == pytest.approx(rate, rel=0.01)


def test_the_cuda_module_loads_without_a_driver():
    if os.environ.get("AA_GAUSSIANS_CUDA") != "1" and not importlib.util.find_spec(
        "aa_gaussians.cuda._cuda"
    ):
        pytest.skip("built without CUDA")
    fault = backend.load("cuda").device_fault(0)
    assert bool(fault) != torch.cuda.is_available()


def test_a_gpu_machine_on_the_cpu_is_told_why(monkeypatch):
    monkeypatch.setattr(backend, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.warns(UserWarning, match="torch has no CUDA; install"):
        assert backend.default_device().type == "cpu"


def test_check_passes_and_can_fail(capsys, monkeypatch):
    check.check()
    assert "Verdict: PASS" in capsys.readouterr().out
    real = check.render
    monkeypatch.setattr(check, "render", lambda s, c, m, b: real(s, c, "classic", b))
    with pytest.raises(SystemExit):
        check.check()
    assert "Verdict: FAIL" in capsys.readouterr().out


def test_the_core_does_not_import_nerfstudio():
    code = "import sys, aa_gaussians; sys.exit('nerfstudio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
