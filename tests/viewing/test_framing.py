"""Where the viewers open, what they draw there, and where the fly-through goes."""

import math
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from scenes import speckled
from scipy.spatial.transform import Rotation

from aa_gaussians import Camera, Gaussians, Method, render
from aa_gaussians.cli import main
from aa_gaussians.demo.scene import orbit
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.export.source import Source
from aa_gaussians.formats import save
from aa_gaussians.formats.similarity import Similarity
from aa_gaussians.viewing import flythrough, routes
from aa_gaussians.viewing.framing import box_around, first_view, up_of
from aa_gaussians.viewing.pictures import Display, Look, Picture

Z = np.array([0.0, 0.0, 1.0])


def moved(scene, degrees=(0, 0, 0), shift=(0, 0, 0), scale=1.0):
    turn = torch.from_numpy(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix())
    return Similarity(turn, torch.tensor(shift).double(), scale)(scene)


def on_a_floor():
    scene = speckled()
    floor = scene.means[:, 2] < -0.54
    scene.quats[floor] = torch.tensor([1.0, 0, 0, 0])
    scene.scales[floor] = torch.tensor([0.03, 0.03, 0.002])
    return scene


def in_a_room():
    """The demo scene within walls of coarse Gaussians."""
    thing, walls = speckled(), speckled(count=3000)
    directions = torch.randn(3000, 3, generator=torch.Generator().manual_seed(1))
    walls.means = 6 * directions / directions.abs().amax(dim=1, keepdim=True)
    walls.scales[:] = 0.4
    parts = {name: torch.cat([it, getattr(walls, name)]) for name, it in thing.tensors().items()}
    return Gaussians(**parts)


def degrees_between(first, second):
    return math.degrees(math.acos(min(1, first @ second)))


def test_up_is_guessed_for_blenders_frame_and_colmaps():
    up, known = up_of(on_a_floor())
    assert not known and up.tolist() == [0, 0, 1]
    tilted = moved(on_a_floor(), (115, 0, 0), (1, 2, 4))  # up is 25 degrees from -y
    truth = Rotation.from_euler("x", 115, degrees=True).apply(Z)
    assert degrees_between(up_of(tilted)[0], truth) < 3
    # A wall that COLMAP's cameras face is flat along z too.
    assert up_of(moved(on_a_floor(), shift=(0, 0, 4)))[0].tolist() == [0, -1, 0]
    assert up_of(replace(tilted, up=(1.0, 0.0, 0.0)))[1]


def test_real_files_open_upright_and_whole(shared):
    for name, truth in {"donut.ply": (0, 0, 1), "playbot": (0, -1, 0)}.items():
        scene = Gaussians.load(shared / "data" / "splats" / name)
        up = up_of(replace(scene, up=None))[0]
        assert degrees_between(up, np.array(truth)) < 1
        cover = render(scene, first_view(scene, up).camera(64, 64)).alpha > 0.5
        assert cover.sum() == cover[1:-1, 1:-1].sum() > 400


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("size", [(96, 54), (39, 70)])
def test_an_object_opens_whole_in_any_units_despite_strays(scale, size):
    scene = moved(speckled(), shift=(50 * scale, 0, 0), scale=scale)
    scene.means[:5] *= 1000
    cover = render(scene, first_view(scene, Z).camera(*size)).alpha > 0.5
    assert cover.sum() == cover[1:-1, 1:-1].sum() > 0.15 * min(size) ** 2
    box = box_around(scene, Z)
    assert box.contains(scene.means).sum() == len(scene) - 5 and box.size.max() < 3 * scale


def test_an_object_that_was_photographed_from_one_side_opens_on_that_side():
    scene = speckled(count=6000)
    unseen = scene.means[:, 1] < 0  # the side that is otherwise taken for the front
    scene.scales[unseen] *= 3
    scene = scene[~unseen | (torch.arange(len(scene)) % 4 == 0)]
    assert first_view(speckled(), Z).eye[1] < -1 and first_view(scene, Z).eye[1] > 1


def test_a_room_opens_from_within_on_its_subject():
    view = first_view(in_a_room(), Z)
    assert np.abs(view.eye).max() < 5 and np.linalg.norm(view.target) < 1


def test_a_run_opens_at_a_camera_that_sees_it_and_orbits_what_that_sees():
    away = Camera.look_at((4, 0, 0), (8, 0, 0), Z, 100, 64, 64)
    towards = Camera.look_at((0, 4, 0), (0, 0, 0), Z, 100, 64, 64)
    view = first_view(speckled(), Z, [away, towards, away])
    assert view.eye == pytest.approx((0, 4, 0), abs=1e-5)
    assert view.target == pytest.approx((0, 0.5, 0), abs=0.15)  # the near side of the ball
    down = Camera.look_at((0, 0, 4), (0, 0, 0), (0, 1, 0), 100, 64, 64)
    assert render(speckled(), first_view(speckled(), Z, [down]).camera(32, 32)).alpha.mean() > 0.2


@pytest.mark.parametrize("method", ["mip", "aaa"])
@pytest.mark.parametrize("size", [(64, 64), (120, 30)])
def test_the_whole_sphere_is_twice_as_wide_as_high(method, size):
    camera = Camera.look_at((3, 0, 0), (0, 0, 0), Z, 50, *size)
    display = Display(Look(Method(method)), projection="equirectangular")
    cover = Picture(in_a_room(), camera, display).image((0, 0, 0)).alpha > 0.5
    height = min(size[0] // 2, size[1])
    assert (cover.any(dim=0).sum(), cover.any(dim=1).sum()) == (2 * height, height)


def eyes_of(route, count=200):
    return np.array([view.eye for view in route.views(count)])


def walk(places, aim):
    shake = np.random.default_rng(0).normal(0, 0.02, (len(places), 2, 3))
    return [
        Camera.look_at(eye + a, aim(eye) + b, Z, 100, 64, 64)
        for eye, (a, b) in zip(np.array(places, float), shake, strict=True)
    ]


def test_an_orbit_loops_at_the_cameras_distance():
    cameras = orbit(30, 64)
    route = routes.around(speckled(), cameras, first_view(speckled(), Z, cameras))
    eyes = eyes_of(route)
    steps = np.linalg.norm(eyes - np.roll(eyes, 1, axis=0), axis=1)
    assert route.closed and steps.max() < 1.3 * steps.min()
    assert np.linalg.norm(eyes, axis=1) == pytest.approx(4, abs=0.25)


def test_an_orbit_keeps_to_the_side_that_was_seen():
    turns = np.linspace(2.6, 3.8, 12)  # across the angle at which bearings wrap round
    cameras = walk([(4 * math.cos(t), 4 * math.sin(t), 1) for t in turns], lambda eye: 0 * eye)
    eyes = eyes_of(routes.around(speckled(), cameras, first_view(speckled(), Z, cameras)))
    bearings = np.arctan2(eyes[:, 1], eyes[:, 0]) % (2 * math.pi)
    assert 2.6 < bearings.min() < 2.8 and 3.6 < bearings.max() < 3.8


def test_an_orbit_does_not_pass_through_a_bush():
    scene, cameras = speckled(), orbit(30, 64)
    view = first_view(scene, Z, cameras)
    bush = eyes_of(routes.around(scene, cameras, view))[70]
    scene.means[:20] = 0.9 * torch.from_numpy(bush)
    scene.scales[:20], scene.opacities[:20] = 0.2, 1
    route = routes.around(scene, cameras, view)
    eyes = eyes_of(route)
    assert not route.closed and np.linalg.norm(eyes - bush, axis=1).min() > 0.5
    assert np.linalg.norm(np.diff(eyes, axis=0), axis=1).sum() > 15  # of 22 for a full turn


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_street_is_followed_without_its_shake(shuffled):
    cameras = walk([(x, 4, 0) for x in np.linspace(-10, 10, 100)], lambda eye: eye - (0, 4, 0))
    view = first_view(speckled(), Z, cameras)
    assert routes.subject_of(cameras, view) is None
    if shuffled:
        cameras[1:] = np.random.default_rng(0).permutation(cameras[1:])
    eyes = eyes_of(routes.along(cameras, view))
    assert eyes[0, 0] < -9.5 and eyes[-1, 0] > 9.5 and (np.diff(eyes[:, 0]) >= 0).all()
    assert np.abs(eyes[:, 1:] - (4, 0)).max() < 0.02


def frames_of(path):
    with av.open(str(path)) as video:
        return [torch.from_numpy(each.to_ndarray(format="rgb24")) / 255 for each in video.decode()]


def test_a_video_of_a_file_shows_it_in_its_own_colours(tmp_path):
    scene = replace(speckled(Method("mip")).baked(), up=(0.0, 0.0, 1.0), background=(0.0, 0.6, 0.0))
    save(scene, tmp_path / "a.ply")
    video = tmp_path / "new: folder" / "a.mp4"
    main(["fly", f"{tmp_path}/a.ply", str(video), "--seconds", "0.4", "--size", "160", "96"])
    frames = frames_of(video)
    assert len(frames) == 12 and list(video.parent.iterdir()) == [video]
    expected = render(scene, first_view(scene, Z).camera(160, 96), background=scene.background).rgb
    assert psnr(frames[0], expected) > 30 > psnr(frames[6], expected)
    assert (frames[0][0, 0] - expected[0, 0]).abs().max() < 0.015


@pytest.mark.parametrize("route", ["auto", "cameras"])
def test_a_video_of_a_run_keeps_the_scene_in_sight(route, facade_run, tmp_path):
    flags = ["--route", route, "--fps", "2", "--size", "64", "48"]
    main(["fly", str(facade_run), str(tmp_path / "a.mkv"), *flags])
    frames = frames_of(tmp_path / "a.mkv")
    assert len(frames) >= 8 and min(frame[16:32, 24:40].mean() for frame in frames) > 0.2
    assert psnr(frames[0], frames[-1]) < 25


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("a.ply", "must end in .mp4"),
        ("a.mp4 --size 63 48", "even"),
        ("a.mp4 --seconds nan", "--seconds"),
        ("a.mp4 --fps 0", "--fps"),
        ("a.mp4 --up 0 0 0", "--up"),
        ("a.mp4 --route cameras", "needs a run"),
    ],
)
def test_a_video_that_cannot_be_made_is_refused(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(speckled(count=50), "a.ply")
    with pytest.raises(SystemExit, match=cause):
        main(["fly", "a.ply", *flags.split()])


def test_an_interrupted_video_leaves_the_earlier_one(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (video := tmp_path / "a.mp4").write_text("earlier")
    monkeypatch.setattr(flythrough, "to_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        flythrough.Flight(video, size=(32, 32)).render(Source(speckled(count=50)))
    assert list(tmp_path.iterdir()) == [video] and video.read_text() == "earlier"
