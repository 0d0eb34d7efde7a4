"""The Python code's CUDA branches, on pretend GPUs."""

import signal
import threading
from dataclasses import replace

import captures
import pytest
import runs
import torch
from core import yard
from emulator.counts import no_sabotage
from emulator.second_device import card_of, pretend_gpus
from nerfstudio.scripts.exporter import ExportGaussianSplat
from nerfstudio.scripts.render import RenderInterpolated
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image

from aa_gaussians import (
    Fitter,
    Gaussians,
    Method,
    Recipe,
    cli,
    formats,
    read_capture,
    render,
    render_features,
)
from aa_gaussians.captures.image_cache import ImageCache
from aa_gaussians.check import awkward_camera, psnr, random_scene
from aa_gaussians.evaluation.levels import Scorer
from aa_gaussians.export.box import Box
from aa_gaussians.export.source import Source
from aa_gaussians.gsplat import rasterization
from aa_gaussians.native import backend, first_use
from aa_gaussians.protocol import Protocol
from aa_gaussians.studio import launch
from aa_gaussians.training.corrections.exposure_guess import ExposureGuess
from aa_gaussians.training.loop import TrainingLoop
from aa_gaussians.training.loop_options import LoopOptions
from aa_gaussians.training.schedule import Event
from aa_gaussians.training.sizing import BYTES_PER_GAUSSIAN
from aa_gaussians.training.strategies import Strategy
from aa_gaussians.viewing.app import FileViewer
from aa_gaussians.viewing.pictures import Display, Look, Picture, cropped, to_bytes

STEPS = 60
ON_GPU = {"machine__device_type": "auto"}


@pytest.fixture
def _already_checked(monkeypatch):
    monkeypatch.setattr(first_use, "require_agreement", lambda module, device: None)


@pytest.fixture
def machine(_already_checked):
    with pretend_gpus() as machine:
        yield machine


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return captures.write_transforms(tmp_path_factory.mktemp("data") / "few", captures.shots()[::2])


@pytest.fixture(scope="module")
def cpu_run(few, tmp_path_factory):
    return runs.train(few, tmp_path_factory.mktemp("outputs"), steps=STEPS)


def test_the_pretence_refuses_what_cuda_would(machine):
    here, there = torch.ones(3), torch.ones(3, device="cuda")
    assert (there * 2).is_cuda and not there.cpu().is_cuda and (there + here[0]).is_cuda
    scene = random_scene(5, 0)
    mistakes = [
        lambda: here + there,
        lambda: here[there.long()],
        there.numpy,
        lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        lambda: there.long() @ there.long(),
        lambda: backend.load("cuda").Image(backend.share(scene.means)),
        lambda: backend.load("portable").Image(backend.share(there)),
    ]
    for mistake in mistakes:
        with pytest.raises((RuntimeError, TypeError), match=r"device|CUDA|CPU"):
            mistake()


@pytest.mark.usefixtures("_already_checked")
def test_a_stopped_and_resumed_run_is_the_cpus(few, cpu_run, tmp_path, after_step):
    devices = []

    def stop(loop):
        devices.append(loop.fitter.device.type)
        signal.raise_signal(signal.SIGTERM)

    after_step(STEPS // 2, stop)
    after_step(STEPS, lambda loop: devices.append(loop.fitter.device.type))
    config = runs.configured(few, tmp_path, steps=STEPS, **ON_GPU)
    with pretend_gpus():
        with pytest.raises(SystemExit):
            runs.ns_train.main(config)
        runs.resume(config.get_base_dir())
    assert devices == ["cuda", "cuda"]
    states = (runs.last_state(run)[1]["fitter"] for run in (config.get_base_dir(), cpu_run))
    runs.assert_same(*states)


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("aaa-gaussians", {"pipeline__as_published": True, "data__cache_images": "cpu"}),
        (
            "analytic-splatting",
            {"model__camera_optimizer__mode": "SO3xR3", "model__use_bilateral_grid": True},
        ),
    ],
)
def test_other_methods_and_options_train(machine, few, tmp_path, method, flags):
    run = runs.train(few, tmp_path, method, steps=30, **ON_GPU, **flags)
    assert runs.last_state(run)[0] == 29 and machine.memories[0].most_allocated


@pytest.mark.usefixtures("_already_checked")
def test_a_run_is_scored_rendered_and_exported_as_on_the_cpu(cpu_run, tmp_path):
    config, expected = cpu_run / "config.yml", runs.evaluate(cpu_run)
    with pretend_gpus():
        assert eval_setup(config)[1].model.scene().means.is_cuda
        assert runs.evaluate(cpu_run)["psnr"] == pytest.approx(expected["psnr"])
        frames = {"output_format": "images", "interpolation_steps": 2}
        RenderInterpolated(config, tmp_path / "frames", pose_source="train", **frames).main()
        ExportGaussianSplat(config, tmp_path).main()
        options = "--max-gaussians 300 --levels 1 --remove-floaters --steps 4"
        cli.main(["export", str(cpu_run), str(tmp_path / "small.ply"), *options.split()])
    assert len(list((tmp_path / "frames").iterdir())) >= 8
    counts = [len(Gaussians.load(tmp_path / f"{n}.ply")) for n in ("splat", "small", "small.lod1")]
    assert counts[0] > 300 >= counts[1] > counts[2] > 0


def test_a_file_is_viewed_and_flown_through_with_float16_colours(machine, cpu_run, tmp_path):
    scene, camera = random_scene(60, 0), awkward_camera()
    halved = scene.for_viewing(backend.default_device())
    assert halved.sh.dtype == torch.float16 and halved.sh.is_cuda
    box = Box.from_degrees((0, 0, 0), (2, 2, 2), (0, 0, 0))
    for projection in ("pinhole", "fisheye"):
        display = Display(Look.of(scene), Look(Method("aaa")), zoom_out=2, projection=projection)
        there, here = (Picture(cropped(each, box), camera, display) for each in (halved, scene))
        assert psnr(there.image((1, 1, 1)).rgb, here.image((1, 1, 1)).rgb) > 60
        assert abs(to_bytes(there.sampling_rate()) - 1.0 * to_bytes(here.sampling_rate())).max() < 2
    FileViewer(Source.read(cpu_run, None), "run", "127.0.0.1", 0).stop()
    options = "--seconds 0.2 --size 32 32"
    cli.main(["fly", str(cpu_run), str(tmp_path / "flight.mp4"), *options.split()])
    assert (tmp_path / "flight.mp4").stat().st_size


def test_the_python_api_gives_the_cpus_images_and_gradients(machine):
    def results(device):
        scene, camera = random_scene(60, 0).to(device), awkward_camera()
        leaves = [scene.means.requires_grad_(), camera.viewmat.requires_grad_()]
        matrices = (camera.viewmat[None].to(device), camera.K[None].to(device))
        fields = (scene.means, scene.quats, scene.scales, scene.opacities, scene.sh)
        images = [
            render(scene, camera, "aaa", torch.ones(3, device=device)).rgb,
            render(scene, camera.scaled(0.3), subpixels="auto").rgb,
            render_features(scene, camera, scene.quats),
            rasterization(*fields, *matrices, 53, 38, sh_degree=3, render_mode="RGB+ED")[0],
        ]
        assert all(image.device.type == device for image in images)
        return [*images, *torch.autograd.grad(sum(image.sum() for image in images), leaves)]

    for there, here in zip(results("cuda"), results("cpu"), strict=True):
        torch.testing.assert_close(there.cpu(), here)


@pytest.fixture(scope="module")
def outdoors(tmp_path_factory):
    """A capture with sky, and measured depth."""
    return read_capture(yard.write_yard(tmp_path_factory.mktemp("yard"), depth_unit=1e-3))


@pytest.mark.usefixtures("_already_checked")
def test_sky_depth_exposures_and_a_start_from_a_file_are_the_cpus(outdoors, tmp_path):
    def trained(device, steps, **options):
        recipe = Recipe(max_gaussians=3000)
        loop = TrainingLoop(outdoors, "mip", steps, recipe, LoopOptions(**options), device=device)
        for _ in range(steps):
            loop.step()
        guess = ExposureGuess(loop.exposures.state_dict())
        scorer = Scorer(loop.fitter.scene(), loop.background, colour_fit=True, expose=guess)
        scores = scorer.summary(outdoors.eval_views[:1])
        return loop.fitter.scene().to("cpu"), (scores["psnr"], scores["cc_psnr"])

    def results(device):
        first, scores = trained(device, 40)
        formats.save(first, tmp_path / "scene.ply")
        second, _ = trained(device, 5, init_from=tmp_path / "scene.ply")
        return {"first": first.tensors(), "scores": scores, "second": second.tensors()}

    with pretend_gpus():
        there = results("cuda")
    runs.assert_same(there, results("cpu"))


def test_a_step_between_events_never_waits_for_the_gpu(machine, outdoors):
    loop = TrainingLoop(outdoors, "mip", 30_000, device="cuda")
    loop.fitter.steps_done = 3001  # exposures are being fitted
    machine.waits.clear()
    for _ in range(20):
        loop.step()
    assert not machine.waits


def test_a_growing_scene_does_not_keep_the_whole_card(machine):
    class GrowsAtEveryStep(Strategy):
        def densify(self, parameters, moment):
            rows = torch.arange(len(parameters) * 21 // 20, device="cuda")
            return parameters.take(rows % len(parameters))

        def schedule(self, plan):
            return [Event(self.densify, range(plan.steps))]

    camera, memory = awkward_camera(8, 8), machine.memories[0]
    scene, recipe = random_scene(1000, 0, size=0.01).to("cuda"), Recipe(max_gaussians=10**6)
    fitter = Fitter(scene, [camera], "mip", recipe, 30_000, strategy=GrowsAtEveryStep())
    target = torch.zeros(8, 8, 3, device="cuda")
    for _ in range(60):
        fitter.step(camera, target)
    assert len(fitter) > 15_000
    assert memory.most_reserved < 3 * memory.most_allocated


@pytest.mark.usefixtures("_already_checked")
def test_the_cap_leaves_room_for_images_that_are_still_uploading(tmp_path, monkeypatch):
    shots = [replace(shot, lens=shot.lens | {"w": 256, "h": 256}) for shot in captures.shots()[:9]]
    blank = Image.new("RGB", (256, 256))
    large = captures.write_transforms(tmp_path / "large", shots, lambda _, path: blank.save(path))
    capture, may_load, load = read_capture(large), threading.Event(), ImageCache._load
    monkeypatch.setattr(ImageCache, "_load", lambda *a: may_load.wait(60) and load(*a))
    with pretend_gpus(memory=8_000_000) as machine:
        loop = TrainingLoop(capture, "mip", 100, device="cuda", protocol=Protocol.of(True))
        may_load.set()
        loop.images.close()
    left = machine.memories[0].total - loop.images.total_bytes
    assert 0.8 * left < loop.fitter.plan.cap * BYTES_PER_GAUSSIAN < left


@pytest.mark.usefixtures("_already_checked")
def test_the_cap_leaves_room_for_aaas_record_of_each_pixels_order():
    def cap(method, side):
        cameras, scene = [awkward_camera(side, side)], random_scene(10, 0).to("cuda")
        return Fitter(scene, cameras, method, Recipe(), 100, budget=10**9).plan.cap

    with pretend_gpus(memory=2 * 10**9):
        assert cap("mip", 1000) - cap("aaa", 1000) > 400 * 1000**2 / BYTES_PER_GAUSSIAN
        assert cap("aaa", 4000) > 0.4 * cap("mip", 4000)


@pytest.mark.usefixtures("_already_checked")
def test_a_rank_touches_only_its_own_card(few, tmp_path):
    config = runs.configured(few, tmp_path, machine__num_devices=2, **ON_GPU)
    with pretend_gpus(cards=2) as machine:
        device = launch._device(config, 1)
        loop = TrainingLoop(read_capture(few), "mip", 100, device=device)
        assert card_of(loop.step()[0]) == 1
    assert machine.contexts == {1}


def test_a_wrong_kernel_stops_a_run_before_its_first_step(emulator, few, tmp_path):
    no_sabotage(emulator).atomics_overwrite = True
    try:
        with pretend_gpus(emulator), pytest.raises(SystemExit, match="do not give the CPU's"):
            runs.train(few, tmp_path / "outputs", **ON_GPU)
    finally:
        no_sabotage(emulator)
    assert not list(tmp_path.rglob("*.ckpt"))
