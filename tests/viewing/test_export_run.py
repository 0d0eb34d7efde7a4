import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import psnr, speckled
from scipy.spatial.transform import Rotation

from aa_gaussians import Camera, Gaussians, Method, render
from aa_gaussians.cli import main
from aa_gaussians.demo.scene import orbit, write_points
from aa_gaussians.export.options import Options
from aa_gaussians.export.pipeline import export_run
from aa_gaussians.formats import save
from aa_gaussians.runs.checkpoint import Run

CAMERAS = orbit(6, 96)
TURN = torch.from_numpy(Rotation.from_rotvec([0.9, -1.7, 0.4]).as_matrix())
METHODS = [
    Method("mip"),
    Method("mip", filter_3d=False, filter_2d=0.3),
    Method("classic"),
    Method("analytic"),
    Method("analytic", filter_3d=False),
    Method("aaa"),
    Method("aaa", sort_per_pixel=False),
]


def run_of(scene, turn=TURN, shift=(0.3, -2.0, 1.0), scale=0.2):
    transform = torch.cat([turn, torch.tensor(shift).double()[:, None]], dim=1)
    return Run(scene, CAMERAS, transform, scale, (1.0, 1.0, 1.0), 0)


def in_dataset(camera, run, origin=(0.0, 0.0, 0.0)):
    """The camera as the dataset lists it."""
    view, turn = camera.viewmat.double(), run.transform[:, :3]
    shift = run.transform[:, 3] + turn @ torch.tensor(origin, dtype=torch.float64)
    viewmat = torch.eye(4)
    viewmat[:3, :3] = view[:3, :3] @ turn
    viewmat[:3, 3] = view[:3, :3] @ shift + view[:3, 3] / run.scale
    return replace(camera, viewmat=viewmat)


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_an_export_seen_from_the_datasets_poses_is_the_model(tmp_path, capsys, method, lossless):
    run = run_of(speckled(method))
    export_run(run, tmp_path / "a.ply", Options(lossless=lossless))
    loaded = Gaussians.load(tmp_path / "a.ply")
    assert loaded.method == method
    assert (loaded.sampling_rates is not None) == (lossless or method.name == "aaa")
    assert ("draw this file differently" in capsys.readouterr().out) == (
        method.name in ("analytic", "aaa")
    )
    for camera in CAMERAS[::2]:
        assert psnr(render(loaded, in_dataset(camera, run)).rgb, render(run.scene, camera).rgb) > 60
    np.testing.assert_allclose(loaded.up, TURN[2], atol=1e-5)


def test_lossless_keeps_the_image_with_sub_pixels_too(tmp_path):
    run, far = run_of(speckled(Method("mip"))), CAMERAS[1].scaled(1 / 4)
    export_run(run, tmp_path / "a.ply", Options(lossless=True))
    image = render(Gaussians.load(tmp_path / "a.ply"), in_dataset(far, run), subpixels="auto").rgb
    assert psnr(image, render(run.scene, far, subpixels="auto").rgb) > 70


@pytest.mark.parametrize(("turn", "scale"), [(-TURN, 1.0), (TURN, 1e-3)], ids=["mirror", "mm"])
def test_mirrored_and_millimetre_datasets(tmp_path, turn, scale):
    run = run_of(speckled(Method("mip")), turn, scale=scale)
    export_run(run, tmp_path / "a.ply")
    image = render(Gaussians.load(tmp_path / "a.ply"), in_dataset(CAMERAS[1], run)).rgb
    assert psnr(image, render(run.scene, CAMERAS[1]).rgb) > 60


def test_a_far_dataset_gets_a_near_origin_in_place_of_rounded_positions(tmp_path):
    run = run_of(speckled(Method("mip")), shift=(5e5, 4e6, 100.0))
    export_run(run, tmp_path / "a.ply")
    line = (tmp_path / "a.ply").read_bytes().split(b"aa-gaussians origin ")[1].split(b"\n")[0]
    camera = in_dataset(CAMERAS[1], run, [float(word) for word in line.split()])
    image = render(Gaussians.load(tmp_path / "a.ply"), camera).rgb
    assert psnr(image, render(run.scene, CAMERAS[1]).rgb) > 60


def test_the_printed_psnr_is_that_of_the_file(tmp_path, capsys):
    run = run_of(speckled(Method("mip")))
    printed = export_run(run, tmp_path / "a.spz").psnr
    assert f"{printed:.1f} dB" in capsys.readouterr().out
    loaded = Gaussians.load(tmp_path / "a.spz")
    scores = [
        psnr(
            render(loaded, in_dataset(camera, run), background=run.background).rgb,
            render(run.scene, camera, background=run.background).rgb,
        )
        for camera in CAMERAS
    ]
    assert printed == pytest.approx(np.mean(scores), abs=1) and printed > 40


def test_aaa_is_adapted_for_spz_which_cannot_hold_its_rates(tmp_path):
    export_run(run_of(speckled(Method("aaa"))), tmp_path / "a.spz", Options(steps=10))
    assert Gaussians.load(tmp_path / "a.spz").method == Method("mip", False, 0.3)


def test_non_finite_gaussians_are_left_out_and_counted(tmp_path, capsys):
    scene = speckled(Method("classic"))
    scene.means[3, 1], scene.sh[5, 2, 0] = torch.nan, torch.inf
    export_run(run_of(scene), tmp_path / "a.ply")
    assert len(Gaussians.load(tmp_path / "a.ply")) == len(scene) - 2
    assert "Left out 2 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("a.obj", [], "the name must end in"),
        ("a.spz", ["--lossless"], "needs a .ply"),
        ("a.ply", ["--lossless", "--for", "0.3"], "cannot be --lossless"),
        ("a.ply", ["--lossless", "--levels", "1"], "cannot be --lossless"),
        ("a.ply", ["--max-gaussians", "0"], "must be 1 or more"),
        ("a.ply", ["--max-megabytes", "nan"], "must be a positive number"),
        ("a.ply", ["--max-megabytes", "1e-4", "--steps", "0"], "one Gaussian takes"),
        ("a.ply", ["--sh-degree", "4"], "must be from 0 to 3"),
        ("a.ply", ["--crop-size", "1", "1", "1"], "needs both"),
        ("a.ply", ["--crop-size", *"111", "--crop-centre", "0", "0", "-99"], "holds no Gaussian"),
        ("a.ply", ["--crop-size", *"101", "--crop-centre", *"000"], "sides over zero"),
    ],
)
def test_a_refused_export_leaves_the_earlier_file(tmp_path, name, flags, cause):
    save(speckled(Method("mip"), 200), tmp_path / "in.ply")
    (tmp_path / name).write_text("earlier")
    with pytest.raises(SystemExit, match=cause):
        main(["export", str(tmp_path / "in.ply"), str(tmp_path / name), *flags])
    assert (tmp_path / name).read_text() == "earlier"


def out_of_range(name):
    """A run whose dataset has values that SPZ has no room for."""
    scene = speckled(Method("mip"))
    if name == "bright":
        scene.sh[:, 0] *= 8
        scene.sh[:, 1:] *= 30
    return run_of(scene, scale={"millimetres": 1e-5, "kilometres": 1e4}.get(name, 1.0))


@pytest.mark.parametrize("name", ["millimetres", "kilometres", "bright"])
def test_values_that_the_format_would_clamp_stop_the_export(tmp_path, name):
    run = out_of_range(name)
    run = replace(run, transform=run.transform * torch.tensor([1, 1, 1, 0]))
    with pytest.raises(ValueError, match=r"nothing is written.*--coordinates model"):
        export_run(run, tmp_path / "a.spz", Options(steps=0))
    assert not list(tmp_path.iterdir())
    if name != "bright":
        assert export_run(run, tmp_path / "a.spz", Options(coordinates="model")).psnr > 40


def test_a_value_out_of_range_that_no_view_shows_is_reported(tmp_path, capsys):
    scene = speckled(Method("classic"))
    scene.scales[7] = 1e-9
    assert export_run(run_of(scene), tmp_path / "a.spz").psnr > 40
    assert "Brought into range" in capsys.readouterr().out


def test_up_is_level_after_a_walk_past_a_building(tmp_path):
    eyes = [(4 * np.cos(angle), 4 * np.sin(angle), -1) for angle in np.linspace(0, 2, 9)]
    up = np.array([0.0, 0.28, 0.96])  # nerfstudio took the cameras' mean for z
    tilt = Rotation.align_vectors([up], [[0, 0, 1]])[0]
    cameras = [Camera.look_at(eye, (0, 0, 0), up, 50, 32, 32) for eye in tilt.apply(eyes)]
    run = replace(run_of(speckled(Method("mip"), 200)), cameras=cameras)
    expected = {"dataset": up @ TURN.numpy(), "model": up, "upright": (0, -1, 0)}
    for coordinates, direction in expected.items():
        export_run(run, tmp_path / "a.ply", Options(coordinates=coordinates))
        np.testing.assert_allclose(Gaussians.load(tmp_path / "a.ply").up, direction, atol=1e-4)


@pytest.mark.parametrize(("name", "steps"), [("a.ply", 2), ("a.spz", 2), ("a.spz", 40)])
def test_adapting_is_never_worse(tmp_path, name, steps):
    run = run_of(speckled(Method("mip", filter_2d=0.25)))
    plain, adapted = (
        export_run(run, tmp_path / name, Options(viewer="0.3", steps=n)).psnr for n in (0, steps)
    )
    assert adapted >= plain


@pytest.mark.parametrize("kind", ["points", "listed", "named", "input", "linked input"])
def test_an_export_never_lands_on_the_files_that_it_came_from(tmp_path, kind):
    run, seeds = run_of(speckled(Method("mip"), 200)), tmp_path / "data/sparse/seeds.ply"
    save(run.scene, seeds)  # a splat file will do for seed points
    target = seeds
    if kind == "points":
        write_points(seeds, 100)
    elif kind == "listed":
        (tmp_path / "data/few.json").write_text(json.dumps({"ply_file_path": "sparse/seeds.ply"}))
    elif kind == "named":
        path = "!!python/object/apply:pathlib.PosixPath"
        manager = f"{{data: {path} [{tmp_path}/data], ply_path: {path} [sparse, seeds.ply]}}"
        (tmp_path / "config.yml").write_text(f"pipeline: {{datamanager: {manager}}}")
        run = replace(run, folder=tmp_path)
    elif kind == "linked input":
        (target := tmp_path / "link.ply").symlink_to(seeds)
    before = seeds.read_bytes()
    with pytest.raises((ValueError, SystemExit), match="would be overwritten"):
        main(["export", str(seeds), str(target)]) if "input" in kind else export_run(run, target)
    assert seeds.read_bytes() == before
    for _ in range(2):  # an earlier export in the dataset's folder is replaced
        export_run(run, seeds.with_name("scene.ply"))


@pytest.mark.parametrize("coordinates", ["model", "upright"])
def test_a_file_for_the_web_says_when_it_will_lean(tmp_path, capsys, coordinates):
    run = run_of(speckled(Method("mip"), 200))
    export_run(run, tmp_path / "a.glb", Options(coordinates=coordinates))
    assert ("90 degrees off upright" in capsys.readouterr().out) == (coordinates == "model")


def test_rounding_that_would_ruin_the_scene_stops_the_export(tmp_path):
    scene = speckled(Method("classic"))
    scene.means[0], scene.sh[0, 0] = 50.0, 1e7  # it takes up all of SOG's table of colours
    with pytest.raises(ValueError, match=r"rounding would leave only .* nothing is written"):
        export_run(run_of(scene), tmp_path / "a.sog", Options(coordinates="model"))
    assert not list(tmp_path.iterdir())


def test_help_imports_nothing_slow():
    program = "from aa_gaussians.cli import main; main(['export', '--help'])"
    command = [sys.executable, "-X", "importtime", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--max-gaussians" in result.stdout and "tyro" in imported
    assert not imported & {"torch", "numpy", "nerfstudio"}
