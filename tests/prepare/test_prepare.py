"""`aa-gaussians prepare`, from footage of a room whose true poses are known."""

import re
import shutil

import numpy as np
import pycolmap
import pytest
import torch
from footage import FOCAL, HEIGHT, WIDTH, photograph, walk, write_video
from PIL import Image
from scipy.spatial.transform import Rotation

from aa_gaussians import read_capture
from aa_gaussians.cli import main
from aa_gaussians.prepare import mappers

POSES = walk(12)


def prepare(source, output, *flags):
    main(["prepare", str(source), str(output), "--threads", "1", *flags])


def assert_true_and_level(folder, poses):
    capture = read_capture(folder, eval_mode="all")
    photos = sorted(capture.train, key=lambda photo: int(re.findall(r"\d+", photo.name)[-1]))
    to_world = torch.stack([photo.viewmat for photo in photos]).double().inverse().numpy()
    to_dataset = capture.transform[:, :3].T.numpy()
    found = Rotation.from_matrix(to_dataset @ to_world[:, :3, :3])
    turns = Rotation.concatenate([rotation for rotation, _ in poses]) * found.inv()
    turn = turns.mean()
    assert np.degrees((turns * turn.inv()).magnitude()).max() < 0.5
    assert turn.apply([0, 1, 0]) == pytest.approx([0, 1, 0], abs=0.02)  # y is down in both

    def normalised(places):
        return (places - places.mean(axis=0)) / places.std(axis=0).sum()

    places = normalised(turn.apply(to_world[:, :3, 3] @ to_dataset.T))
    assert np.abs(places - normalised(np.array([eye for _, eye in poses]))).max() < 0.03
    assert all(photo.lens.fx == pytest.approx(FOCAL, rel=0.03) for photo in photos)
    assert len(capture.seed_points()[0]) > 300
    return photos


def test_a_rotated_h265_video_becomes_a_level_capture(tmp_path, capfd):
    sideways = [np.rot90(photograph(pose)) for pose in POSES]
    video = write_video(tmp_path / "my clip.mov", sideways, "libx265", turn=-90)
    prepare(video, output := tmp_path / "my scene")
    assert_true_and_level(output, POSES)
    printed = capfd.readouterr()
    assert "12 of 12 frames got a pose" in printed.out and "Matching: done" in printed.out
    assert printed.out.endswith(f"ns-train mip-splatting --data '{output}'\n") and not printed.err
    assert "one by one" not in printed.out  # the quick way was enough
    assert sorted(path.name for path in output.iterdir()) == ["images", "sparse"]


def test_a_folder_as_people_have_them_and_advice_where_few_get_a_pose(tmp_path, capsys):
    (source := tmp_path / "photos").mkdir()
    (source / "masks").mkdir()
    kept = np.ones((HEIGHT, WIDTH), bool)
    kept[20:70, 30:100] = False
    for number, pose in enumerate(POSES):
        exif, pixels = Image.Exif(), photograph(pose)
        pixels[~kept] = photograph(POSES[0], room=9)[~kept]  # moves with the camera, as a hand does
        if number % 3 == 0:
            exif[0x0112], pixels = 6, np.rot90(pixels)
        name = f"shot ({number}).{('JPG', 'png', 'webp')[number % 3]}"
        Image.fromarray(pixels).save(source / name, quality=98, exif=exif)
        Image.fromarray(kept).save(source / f"masks/shot ({number}).png")
    for room in (1, 2):
        Image.fromarray(photograph(POSES[3], room)).save(source / f"elsewhere {room}.png")
    (source / "cut.jpg").write_bytes((source / "shot (0).JPG").read_bytes()[:2000])
    shutil.copy(source / "cut.jpg", source / "._shot (0).JPG")
    before = {path: path.read_bytes() for path in source.rglob("*.*")}

    prepare(source, tmp_path / "scene")
    photos = assert_true_and_level(tmp_path / "scene", POSES)
    assert all(np.array_equal(photo.read()[1], kept) for photo in photos)
    printed = capsys.readouterr().out
    assert printed.count("Skipped: ") == 1 and "cut.jpg cannot be read" in printed
    assert "12 of 14 photos got a pose" in printed
    assert "No pose: elsewhere_1.png, elsewhere_2.png" in printed and "Move slowly" in printed
    assert before == {path: path.read_bytes() for path in source.rglob("*.*")}


def test_poses_that_contradict_the_matches_lose_to_a_second_try(tmp_path, monkeypatch, capsys):
    def wrongly_joined(features):
        (model,) = all_at_once(features)
        twist = pycolmap.Rigid3d(pycolmap.Rotation3d([0.2, 0, 0]), [0, 0, 0])
        for key in sorted(model.reg_image_ids())[4:]:
            frame = model.image(key).frame
            frame.rig_from_world = twist * frame.rig_from_world
        return [model]

    all_at_once, poses = mappers.all_at_once, POSES[2:10]
    monkeypatch.setattr(mappers, "all_at_once", wrongly_joined)
    prepare(video_of(poses)(tmp_path), tmp_path / "scene")
    assert_true_and_level(tmp_path / "scene", poses)
    assert "Some poses may be wrong" not in capsys.readouterr().out

    monkeypatch.setattr(mappers, "one_by_one", lambda features: [])
    prepare(tmp_path / "a.mp4", tmp_path / "wrong")
    assert "Some poses may be wrong" in capsys.readouterr().out


def video_of(poses, name="a.mp4", **how):
    return lambda folder: write_video(folder / name, map(photograph, poses), **how)


def cut_short(make):
    def cut(folder):
        data = (path := make(folder)).read_bytes()
        path.write_bytes(data[: len(data) // 2])
        return path

    return cut


def folder_of(files):
    def make(folder):
        (folder := folder / "in").mkdir()
        for name, room in files.items():
            if room is None:
                (folder / name).write_text("no picture")
            else:
                Image.fromarray(photograph(POSES[0], room)).save(folder / name)
        return folder

    return make


def pan_through_a_lens(folder):
    """Its distortion makes a turn on the spot look a little like parallax."""
    frames = [photograph(pose, barrel=0.15) for pose in walk(12, step=0)[2:10]]
    return write_video(folder / "a.mp4", frames)


LONG = walk(40)
REFUSALS = {
    "a pan from one spot": (video_of(walk(16, step=0)[4:12]), "has no parallax: the camera stood"),
    "a pan through a real lens": (pan_through_a_lens, "has no parallax: the camera stood"),
    "a tripod": (video_of(POSES[:1] * 8), "has no parallax: the picture does not move"),
    "an MP4 without its index": (cut_short(video_of(LONG)), "truncated"),
    "an MP4 with its index first": (
        cut_short(video_of(LONG, options={"movflags": "faststart"})),
        r"is truncated: it ends after 0\.\d of its 1\.3 seconds",
    ),
    "half an MKV": (cut_short(video_of(LONG, "a.mkv")), "is truncated: it ends after"),
    "an empty file": (lambda f: (f / "a.mp4").touch() or f / "a.mp4", "cannot be read as a video"),
    "an empty folder": (folder_of({}), "holds no photos"),
    "a folder with a video": (folder_of({"a.MOV": None}), "holds no photos.*name the file.*a.MOV"),
    "a folder of raw files": (folder_of({"a.CR3": None}), "holds no photos.*convert.*a.CR3"),
    "two photos": (folder_of({"a.png": 0, "b.png": 0}), "has 2 usable photos"),
    "unrelated photos": (folder_of({f"{n}.png": n for n in range(3)}), "show the same thing"),
    "one photo": (lambda f: folder_of({"a.png": 0})(f) / "a.png", "is one photo"),
    "nothing": (lambda folder: folder / "gone.mp4", "does not exist"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_the_cause_and_leaves_nothing(case, tmp_path):
    make, message = REFUSALS[case]
    source = make(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match=message):
        prepare(source, tmp_path / "out")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_that_holds_anything_is_not_written_to(tmp_path):
    source = folder_of({"a.png": 0})(tmp_path)
    with pytest.raises(SystemExit, match="already exists"):
        prepare(source, source)
    assert [path.name for path in source.iterdir()] == ["a.png"]
