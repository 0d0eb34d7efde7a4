"""Our files in independent programs from npm, and theirs in ours."""

import json
import subprocess
from dataclasses import replace

import pytest
import torch
from scenes import psnr, speckled
from scipy.spatial.transform import Rotation
from web_renderers import screenshot, screenshots

from aa_gaussians import Camera, Gaussians, Method, render
from aa_gaussians.cli import main
from aa_gaussians.demo.scene import orbit
from aa_gaussians.formats import load, save, save_levels, streamed_sog, within_range
from aa_gaussians.formats.similarity import Similarity
from aa_gaussians.gaussians import SH_C0
from aa_gaussians.runs.checkpoint import load_run

VIEW = orbit(2, 160, phase=0.5)[0]
WHITE = (1.0, 1.0, 1.0)
FILES = [
    "a.ply",
    "a.compressed.ply",
    "a.spz",
    "3.spz",
    "a.sog",
    "meta.json",
    "lod-meta.json",
    "a.glb",
]


def turn(rotation):
    return Similarity(torch.tensor(rotation.as_matrix()), torch.zeros(3).double())


def saved(scene, folder, name):
    scene = within_range(scene, name)[0]
    save(scene, folder / name, spz_version=3 if name == "3.spz" else 4)
    return folder / name


@pytest.fixture
def splat_transform(node_modules, tmp_path):
    program = node_modules / "@playcanvas/splat-transform/bin/cli.mjs"
    command = ["node", program, "--gpu", "cpu", "--max-workers", "0", "--quiet"]
    return lambda *arguments: subprocess.run([*command, *arguments], cwd=tmp_path, check=True)


@pytest.fixture
def exported(trained, tmp_path):
    def exported(method, name, *flags):
        main(["export", str(trained(method)), str(tmp_path / name), *flags])
        return tmp_path / name

    return exported


@pytest.fixture
def score(trained, page, node_modules):
    """The PSNR of a renderer's screenshot of a file, against the trained model's own image."""

    def score(renderer, file, method, options=None):
        own = render(load_run(trained(method)).scene, VIEW, background=WHITE).rgb
        value = psnr(screenshot(page, renderer, file, VIEW, options), own)
        print(f"{method} {file.name} in {renderer}: {value:.1f} dB")
        return value

    return score


# By default PlayCanvas drops splats under two pixels, which classic's dilation makes use of.
@pytest.mark.parametrize(("method", "options"), [("mip", {}), ("classic", {"minPixelSize": 0})])
def test_playcanvas_picks_its_filter_from_our_marker(exported, score, method, options):
    assert score("playcanvas", exported(method, "plain.ply"), method, options) > 35


@pytest.mark.parametrize(
    ("method", "kind", "options"),
    [
        ("mip", "0.3", {}),
        ("analytic", "0.3", {}),
        ("aaa", "0.1", {"blurAmount": 0.1}),
    ],
)
def test_an_adapted_export_beats_the_plain_one_in_spark(exported, score, method, kind, options):
    plain = score("spark", exported(method, "plain.ply"), method, options)
    adapted = score("spark", exported(method, "adapted.ply", "--for", kind), method, options)
    assert adapted > max(35, plain + 1)


def test_adapting_makes_up_for_most_of_an_uncompensated_dilation(exported, score):
    # Such a viewer cannot draw the demo's thinnest wires, whatever the file holds.
    options = {"blurAmount": 0, "preBlurAmount": 0.3}
    plain = score("spark", exported("analytic", "plain.ply"), "analytic", options)
    adapted = exported("analytic", "adapted.ply", "--for", "none")
    assert score("spark", adapted, "analytic", options) > plain + 10


def test_spark_opens_our_spz(exported, score):
    assert score("spark", exported("aaa", "adapted.spz"), "aaa") > 35


@pytest.mark.parametrize(
    ("ours", "theirs", "flags", "least"),
    [
        ("a.ply", "b.ply", [], 80),
        ("a.spz", "b.ply", [], 70),
        ("a.ply", "b.compressed.ply", [], 50),
        ("a.ply", "b.spz", [], 40),
        ("a.ply", "b.spz", ["--spz-version", "3"], 40),
        ("a.ply", "b.glb", [], 80),
        ("a.ply", "b.sog", [], 40),
        ("a.ply", "meta.json", ["--sog-version", "2"], 40),
    ],
)
def test_splat_transform_converts_our_files(splat_transform, tmp_path, ours, theirs, flags, least):
    scene = speckled(Method("mip"), 1024).baked()
    scene.sh[:, 1:] = scene.sh[torch.arange(1024) % 16, 1:]  # few enough for SOG's palette
    save(scene, tmp_path / ours)
    splat_transform(*flags, ours, theirs)
    written, converted = Gaussians.load(tmp_path / ours), Gaussians.load(tmp_path / theirs)
    assert len(converted) == len(scene)
    assert converted.method == (None if theirs == "b.glb" else Method("mip"))  # glTF has no flag
    converted.method = scene.method
    value = psnr(render(converted, VIEW).rgb, render(written, VIEW).rgb)
    print(f"{ours} to {theirs} {flags}: {value:.1f} dB")
    assert value > least


@pytest.fixture
def made_up():
    """A scene that stands as viewers expect a splat file's to, with -y up, and a level camera."""
    scene = replace(speckled(Method("mip"), 1024).baked(), up=(0.0, 0.0, 1.0))
    scene = turn(Rotation.from_euler("x", 90, degrees=True))(scene)
    return scene, Camera.look_at((2.5, -1.5, 2.5), (0, 0, 0), (0, -1, 0), 260, 160, 160)


@pytest.fixture
def real(shared):
    """The top of a trained scene, turned so that its values are on no format's grid."""
    scene = load(shared / "data/splats/playbot", "mip")
    top = scene[scene.means[:, 1].argsort()[:20_000]]
    top = turn(Rotation.from_rotvec([0.1, 0.5, 0.2]))(top)
    centre, size = top.means.mean(dim=0), top.means.std(dim=0).norm()
    eye = centre + size * torch.tensor([2.0, -2.0, -2.0])
    return top, Camera.look_at(eye.tolist(), centre.tolist(), (0, -1, 0), 480, 400, 400)


@pytest.mark.parametrize("which", ["made_up", "real"])
def test_each_format_read_back_by_us_and_by_splat_transform(
    request, splat_transform, tmp_path, which
):
    scene, camera = request.getfixturevalue(which)
    files = [saved(scene, tmp_path, name) for name in FILES]
    splat_transform(*files, "all.ply")
    theirs, original = load(tmp_path / "all.ply", scene.method), render(scene, camera)
    assert len(theirs) == len(files) * len(scene) and original.alpha.mean() > 0.15
    for index, file in enumerate(files):
        both = load(file), theirs[index * len(scene) : (index + 1) * len(scene)]
        values = [psnr(render(each, camera).rgb, original.rgb) for each in both]
        print(f"{file.name}: {values[0]:.1f} dB, and {values[1]:.1f} through splat-transform")
        assert min(values) >= 38, file.name


def test_the_gltf_passes_the_validator_of_khronos(node_modules, made_up, tmp_path):
    # Its latest release is older than the extension, and rejects every attribute name that starts
    # with an extension's. So it also gets each file with the names marked as an application's own.
    files = [saved(made_up[0], tmp_path, name) for name in ("a.glb", "a.gltf")]
    for file in files[:2]:
        files.append(file.with_stem("renamed"))
        files[-1].write_bytes(
            file.read_bytes().replace(b'"KHR_gaussian_splatting:', b'"_HR_gaussian_splatting:')
        )
    script = """
        const bytes = (file) => new Uint8Array(require("fs").readFileSync(file));
        const check = (file) => require("gltf-validator").validateBytes(bytes(file));
        Promise.all(process.argv.slice(1).map(check)).then((it) => console.log(JSON.stringify(it)));
    """
    output = subprocess.check_output(["node", "-e", script, *files], cwd=node_modules.parent)
    for file, report in zip(files, json.loads(output), strict=True):
        faults = [it for it in report["issues"]["messages"] if it["severity"] < 2]
        assert len(faults) == (0 if file.stem == "renamed" else 3 + 16), faults
        for fault in faults:
            assert fault["code"] == "MESH_PRIMITIVE_INVALID_ATTRIBUTE"
            assert "/KHR_gaussian_splatting:" in fault["pointer"]


def test_the_reference_library_lines_our_spz_up_with_the_ply(node_modules, made_up, tmp_path):
    script = """
        import create from "@adobe/spz";
        import { readFileSync } from "fs";
        const spz = await create();
        const to = spz.CoordinateSystem.RDF;
        const cloud = spz.loadSpzFromBuffer(readFileSync(process.argv[1]), { to });
        console.log("\\n" + JSON.stringify([...cloud.positions]));
    """
    command = ["node", "--input-type=module", "-e", script, saved(made_up[0], tmp_path, "a.spz")]
    output = subprocess.check_output(command, cwd=node_modules.parent)
    means = torch.tensor(json.loads(output.splitlines()[-1])).reshape(-1, 3)
    torch.testing.assert_close(means, made_up[0].means, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("renderer", "options", "names"),
    [
        ("spark", {"blurAmount": 0.1}, ["a.compressed.ply", "a.spz", "3.spz", "a.sog"]),
        (
            "playcanvas",
            {},
            ["a.compressed.ply", "3.spz", "a.sog", "meta.json", "lod-meta.json", "a.glb"],
        ),
    ],
)
def test_each_format_shows_upright(page, node_modules, made_up, tmp_path, renderer, options, names):
    scene, camera = made_up
    # A viewer turns the other formats over itself. A glTF has +y up already.
    above = Camera.look_at((-2.5, 1.5, 2.5), (0, 0, 0), (0, 1, 0), 260, 160, 160)
    shots = [(saved(scene, tmp_path, name), above if name == "a.glb" else camera) for name in names]
    for name, image in zip(names, screenshots(page, renderer, shots, options), strict=True):
        # PlayCanvas draws a glTF, which has no anti-aliasing flag, as the original 3DGS would.
        own = render(scene, camera, "classic" if name == "a.glb" else None, WHITE).rgb
        print(f"{name} in {renderer}: {psnr(image, own):.1f} dB")
        assert psnr(image, own) > 35 > psnr(image, own.flip(0, 1)) + 10, name


def test_playcanvas_switches_levels_as_the_camera_moves(
    page, node_modules, made_up, tmp_path, monkeypatch
):
    monkeypatch.setattr(streamed_sog, "_LEAF", 400)
    levels = []
    for level, colour in enumerate(torch.eye(3)):  # red, green and blue
        scene = made_up[0][:: 4**level]
        sh = ((colour - 0.5) / SH_C0).expand(len(scene), 1, 3)
        levels.append(replace(scene, sh=sh, scales=scene.scales * 2**level))
    save_levels(levels, tmp_path / "lod-meta.json")
    # By default a level lasts to 5 units, the next to 15. It scales these by the field of view.
    distances = [3, 12, 45, 3]
    cameras = [Camera.look_at((0, 0, d), (0, 0, 0), (0, -1, 0), 200, 160, 160) for d in distances]
    shots = [(tmp_path / "lod-meta.json", camera) for camera in cameras]
    images = screenshots(page, "playcanvas", shots, {"splatBudgetMode": "limit", "minPixelSize": 0})
    for image, level in zip(images, [0, 1, 2, 0], strict=True):
        absorbed = (1 - image).sum(dim=(0, 1))
        assert absorbed[level] < 0.02 * absorbed.max() and absorbed.max() > 3, absorbed
