"""What can be shown of the CUDA path without a GPU."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from emulator.counts import fresh_counts, step_counts

from aa_gaussians import Method, check, render
from aa_gaussians.check import Result, awkward_camera, random_scene
from aa_gaussians.native import backend
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.recipe import Recipe


@pytest.mark.parametrize(("fault", "noticed"), [(0, True), (1, True), (2, True), (3, False)])
def test_the_emulator_notices_faults(emulator, fault, noticed):
    notices = ctypes.CDLL(emulator.__file__).emulator_notices
    notices.restype = ctypes.c_bool
    assert notices(fault) == noticed


@pytest.mark.parametrize(("name", "library_calls"), [("mip", 3), ("aaa", 2)])
def test_a_step_is_eight_kernels_and_waits_once_at_its_end(emulator, name, library_calls):
    camera, target = awkward_camera(), torch.zeros(38, 53, 3)
    waits_so_far = []
    with backend.using(emulator):
        fitter = Fitter(random_scene(50, 0), [camera], Method(name), Recipe.fine_tune(), 100)
        fitter.step(camera, target, (0, 0, 0))
        counts = fresh_counts(emulator)
        with backend.observing(lambda stage: waits_so_far.append(counts.waits)):
            fitter.step(camera, target, (0, 0, 0))
    assert (counts.launches, counts.library_calls) == (8, library_calls)
    assert (counts.copies, counts.waits) == (3, 1)
    assert waits_so_far == [0] * 8


@pytest.fixture
def _fresh_rasterizers(monkeypatch):
    """Those in the pool have learned how much room earlier frames took."""
    monkeypatch.setattr("aa_gaussians.native.rasterizer._idle", defaultdict(list))


def among_copies_out_of_view(scene, copies, place):
    rows = torch.arange(len(scene) * copies)
    many = scene[rows % len(scene)]
    many.means[:, 1] += 100.0 * (rows // len(scene) - place)
    return many


@pytest.mark.usefixtures("_fresh_rasterizers")
@pytest.mark.parametrize("name", ["mip", "aaa"])
def test_gaussians_out_of_view_are_neither_projected_sorted_nor_updated(emulator, name):
    one, camera = random_scene(320, 0, size=0.03), awkward_camera()
    many = among_copies_out_of_view(one, 60, 51)  # the visible ones straddle two chunks
    with backend.using(emulator):
        few, more = (step_counts(emulator, scene, camera, name)[1] for scene in (one, many))
        assert torch.equal(render(one, camera, name).rgb, render(many, camera, name).rgb)
    assert few.projected_warps == more.projected_warps == 10
    assert few.updated_warps == more.updated_warps == 10
    assert more.sorted_pairs < few.sorted_pairs + len(many) / 10


def test_aaa_sorts_few_of_playbots_patches_again(emulator, playbot):
    counts = fresh_counts(emulator)
    with backend.using(emulator):
        image = render(*playbot, "aaa")
    assert counts.sorted_patches > 15_000
    assert counts.resorted_patches < 0.05 * counts.sorted_patches
    assert check.psnr(image.rgb, render(*playbot, "aaa").rgb) > 60


def test_aaas_backward_pass_does_not_sort(emulator):
    tangle = random_scene(300, 14, size=0.2, elongation=0.8)
    tangle.opacities *= 0.3
    with backend.using(emulator):
        forward, step = step_counts(emulator, tangle, awkward_camera(16, 12), "aaa")
    assert step.launches == forward.launches + 3
    for sorts in ("sorted_pairs", "queue_sorts", "sorted_patches", "resorted_patches"):
        assert getattr(step, sorts) == getattr(forward, sorts) > 0


@pytest.mark.usefixtures("_fresh_rasterizers")
def test_a_record_that_outgrows_its_pages_is_made_again(emulator):
    scene, camera = random_scene(200, 0, size=0.3), awkward_camera(160, 96)
    scene.opacities *= 0.1
    counts = fresh_counts(emulator)
    with backend.using(emulator):
        first = replace(Result.of(render, scene, camera, Method("aaa")), image=None)
        assert counts.waits == 3  # short of entries, then of pages, then of neither
        with_room = Result.of(render, scene, camera, Method("aaa"))
    assert counts.waits == 4
    assert max(first.errors(with_room).values()) < 1e-5


@pytest.mark.usefixtures("_fresh_rasterizers")
def test_a_step_that_outgrows_its_buffers_is_applied_once(emulator):
    camera, stages = awkward_camera(64, 48), []
    with backend.using(emulator), backend.observing(stages.append):
        scene = random_scene(300, 0, size=0.3)
        fitter = Fitter(scene, [camera], Method(), Recipe.fine_tune(), 100)
        rate = fitter.optimizer_settings()["rates"][0] * 0.1
        fitter.step(camera, torch.zeros(48, 64, 3), (0, 0, 0))
    assert stages.count("project backward") == 2
    assert fitter.state_dict()["parameters"]["statistics"][:, 2].max() == 1
    assert (fitter.scene().means - scene.means).abs().max() == pytest.approx(rate, rel=0.01)


@pytest.mark.usefixtures("_fresh_rasterizers")
def test_room_is_kept_through_a_few_small_frames_and_not_through_many(emulator):
    large, camera = random_scene(6000, 0, size=0.2), awkward_camera(16, 16)

    def counts_of(*scenes):
        counts = fresh_counts(emulator)
        for scene in scenes:
            render(scene, camera)
        return counts

    with backend.using(emulator):
        assert counts_of(large).waits == 2
        assert counts_of(*[large[:10]] * 10, large).waits == 11
        assert counts_of(large[:10]).sorted_pairs > 5000
        counts_of(*[large[:10]] * 40)
        assert counts_of(large[:10]).sorted_pairs < 1200


@pytest.mark.parametrize("sh_count", [1, 4, 9, 16])
def test_float16_colours_are_drawn_as_their_float32_values(main_device, sh_count):
    scene, camera = random_scene(70, 0).to(main_device), awkward_camera()
    scene.sh = scene.sh[:, :sh_count]
    scene.sh[:2, -1, -1] = torch.tensor([torch.inf, 1e-6])
    halved = replace(scene, sh=scene.sh.half())
    image = render(halved, camera).rgb
    assert torch.equal(image, render(replace(scene, sh=halved.sh.float()), camera).rgb)
    assert check.psnr(image, render(scene, camera).rgb) > 70
    with pytest.raises(TypeError, match="sh must be float32"):
        Fitter(halved, [camera], "mip", Recipe(), 10)
    halved.means.requires_grad_()
    with pytest.raises(TypeError, match="float32 where gradients are wanted"):
        render(halved, camera)


def test_the_cuda_module_loads_without_a_driver():
    if os.environ.get("AA_GAUSSIANS_CUDA") != "1" and not importlib.util.find_spec(
        "aa_gaussians.cuda._cuda"
    ):
        pytest.skip("built without CUDA")
    fault = backend.load("cuda").device_fault(0)
    assert bool(fault) != torch.cuda.is_available()


def test_a_gpu_machine_on_the_cpu_is_told_why(monkeypatch):
    monkeypatch.setattr(backend, "has_nvidia_gpu", lambda: True)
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
