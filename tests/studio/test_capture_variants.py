"""A capture as other tools and people write it must read as the plain one does, and say so."""

import json
import shutil
import unicodedata
from dataclasses import replace

import numpy as np
import plyfile
import pycolmap
import pytest
import torch
from captures import edit_listing, seed_points, shots, write_colmap, write_transforms
from nerfstudio.configs.dataparser_configs import dataparsers
from PIL import Image
from runs import GOOD, train, true_psnr, typed

from aa_gaussians import read_capture
from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.protocol import PUBLISHED
from aa_gaussians.studio.capture import capture_of

MODEL = "sparse/0"


@pytest.fixture(scope="module")
def originals(tmp_path_factory, plain):
    folder = tmp_path_factory.mktemp("originals")
    models = {kind: write_colmap(folder / kind, shots(), f".{kind}") for kind in ("txt", "bin")}
    return models | {"json": plain}


@pytest.fixture
def copy(originals, tmp_path):
    return lambda kind: shutil.copytree(originals[kind], tmp_path / kind)


def log(capture):
    return "\n".join(note.text for note in capture.notes)


def assert_same_photos(photos, others):
    assert len(photos) == len(others) > 0
    for photo, other in zip(photos, others, strict=True):
        torch.testing.assert_close(photo.viewmat, other.viewmat)
        assert photo.lens.fx == pytest.approx(other.lens.fx)
        assert np.array_equal(photo.read()[0], other.read()[0])


def assert_same(capture, other):
    assert_same_photos(capture.train, other.train)
    assert_same_photos(capture.evaluation, other.evaluation)
    torch.testing.assert_close(capture.transform, other.transform)
    torch.testing.assert_close(capture.seed_points(), other.seed_points())
    assert capture.viewing_distance == pytest.approx(other.viewing_distance, rel=0.01)


def edit_text(path, edit, **how):
    path.write_text(edit(path.read_text()), **how)


def renamed(listed, stored=None):
    """Gives photo 001 the name `listed` in the model, and the path `stored` in the dataset."""

    def change(folder):
        text = (folder / MODEL / "images.txt").read_text()
        for path in sorted((folder / "images").rename(folder / ".before").iterdir()):
            text = text.replace(f" {path.name}", f" {listed.format(path.stem)}")
            target = folder / (stored or f"images/{listed}").format(path.stem)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        (folder / MODEL / "images.txt").write_text(text, encoding="utf-8")

    return change


def saved_on_windows(folder):
    for path in (folder / MODEL).iterdir():
        edit_text(path, str, encoding="utf-8-sig", newline="\r\n")


def without_empty_lines(folder):
    edit_text(folder / MODEL / "images.txt", lambda text: text.replace("\n\n", "\n"))


def write_cloud(path, positions, colours, names="red,green,blue", text=False):
    rows = np.rec.fromarrays([*positions.T, *colours.T], names=f"x,y,z,{names}")
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")], text=text).write(path)


def points_as_ply(folder):
    (folder / MODEL / "points3D.txt").write_text("# no points\n")
    write_cloud(folder / MODEL / "points3D.ply", *seed_points())


def model_in(place):
    def change(folder):
        (folder / place).mkdir(parents=True, exist_ok=True)
        for path in list((folder / MODEL).iterdir()):
            path.rename(folder / place / path.name)

    return change


COLMAP_VARIANTS = {
    "backslashes": renamed("left\\{}.png", "images/left/{}.png"),
    "spaces": renamed("my shot ({}).png"),
    "a number after a space": renamed("shot {} 7.png"),
    "upper-case files": renamed("{}.png", "images/{}.PNG"),
    "an upper-case folder": renamed("{}.png", "Images/{}.png"),
    "accents as macOS stores them": renamed(
        "é{}.png", unicodedata.normalize("NFD", "images/é{}.png")
    ),
    "another extension": renamed("{}.jpg", "images/{}.png"),
    "names that repeat the folder": renamed("images/{}.png", "images/{}.png"),
    "another computer's paths": renamed("C:\\Users\\me\\shots\\{}.png", "images/{}.png"),
    "photos beside the model": renamed("{}.png", "{}.png"),
    "a byte order mark": saved_on_windows,
    "no empty lines": without_empty_lines,
    "points3D.ply": points_as_ply,
    **{f"the model in {p}": model_in(p) for p in ("sparse", "sparse/3", "colmap/sparse", ".")},
}


@pytest.mark.parametrize("variant", COLMAP_VARIANTS)
def test_a_colmap_model_reads_the_same(variant, copy, originals):
    COLMAP_VARIANTS[variant](folder := copy("txt"))
    assert_same(read_capture(folder), read_capture(originals["txt"]))


def test_a_model_as_colmap_4_writes_it_reads_as_pycolmap_reads_it(tmp_path):
    options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_cameras_per_rig=2)
    options.num_frames_per_rig = 4
    model = pycolmap.synthesize_dataset(options)
    (tmp_path / "images").mkdir()
    for image in model.images.values():
        Image.new("L", (image.camera.width, image.camera.height)).save(
            tmp_path / "images" / image.name
        )
    as_listed = {"orientation_method": "none", "center_method": "none", "auto_scale_poses": False}
    for name, write in {"binary": model.write_binary, "text": model.write_text}.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name)
        capture = read_capture(
            tmp_path,
            colmap_path=tmp_path / name,
            eval_mode="all",
            assume_colmap_world_coordinate_convention=False,
            **as_listed,
        )
        assert (len(capture.train), len(capture.seed_points()[0])) == (8, model.num_points3D())
        for photo in capture.train:
            expected = model.find_image_with_name(photo.name).cam_from_world().matrix()
            assert np.allclose(photo.viewmat[:3], expected, atol=1e-5)


def test_a_listing_from_another_computer_finds_its_photos_and_masks(copy, plain):
    folder = copy("json")
    (folder / "m").mkdir()
    Image.new("L", (48, 48), 255).save(folder / "m/000.png")

    def elsewhere(listing):
        for frame in listing["frames"]:
            frame["file_path"] = f"/home/someone/scan/{frame['file_path']}"
        listing["frames"][0]["mask_path"] = "/home/someone/scan/m/000.png"

    capture = read_capture(edit_listing(folder, elsewhere))
    assert_same(capture, read_capture(plain))
    assert capture.train[0].mask_path == folder / "m/000.png"
    assert f"is read as {folder}/images/000.png" in log(capture)


def test_the_cameras_of_a_rig_never_share_a_relocated_photo(copy):
    def as_a_rig(listing):
        for index, frame in enumerate(listing["frames"]):
            frame["file_path"] = f"/scan/camera{index % 2}/{index // 2:03d}.png"

    with pytest.raises(CaptureError, match="lists 20 images and none exists"):
        read_capture(edit_listing(copy("json"), as_a_rig))


def test_a_wrong_folder_gets_a_pointer_to_the_right_one(copy):
    folder = copy("txt")
    for wrong in (folder / "images", folder.parent):
        with pytest.raises(CaptureError, match=f"There is a capture in {folder}$"):
            read_capture(wrong)
    with pytest.raises(CaptureError, match=r"--images-path \.\./\.\./images"):
        read_capture(folder / MODEL)
    (folder / "images").rename(folder / "input")
    with pytest.raises(CaptureError, match="--images-path input"):
        read_capture(folder)


def test_the_largest_model_is_used_and_the_others_are_named(copy, originals, tmp_path):
    folder = copy("bin")
    (folder / MODEL).rename(folder / "sparse/1")
    fragment = write_colmap(tmp_path / "fragment", shots()[:3], ".bin", scale=3.0)
    shutil.copytree(fragment / MODEL, folder / MODEL)
    capture = read_capture(folder)
    assert_same(capture, read_capture(originals["bin"]))
    assert f"Capture: the COLMAP model in {folder}/sparse/1" in log(capture)
    assert f"Not used: the model in {folder}/sparse/0 (binary), of 3 photos" in log(capture)


@pytest.mark.parametrize("text_has_points", [True, False])
def test_cameras_and_points_come_from_one_model(text_has_points, copy, originals, tmp_path):
    folder, place = copy("bin"), {"scale": 3.0, "offset": (5, 0, 1), "points": text_has_points}
    moved = write_colmap(tmp_path / "moved", shots(), ".txt", **place)
    shutil.copytree(moved / MODEL, folder / MODEL, dirs_exist_ok=True)
    assert_same(read_capture(folder), read_capture(moved if text_has_points else originals["bin"]))


ELSEWHERE = {"scale": 0.2, "offset": (5, 0, 1)}
MODELS_BESIDE = {  # the photos in the model, their place, and whether they have the listed names
    "in the same coordinates": (slice(None), {}, True),
    "the same, but fewer and renamed": (slice(None, 3, -1), {}, False),
    "in other coordinates": (slice(15), ELSEWHERE, True),
    "in others, and renamed in order": (slice(None), ELSEWHERE, False),
}


@pytest.mark.parametrize("case", MODELS_BESIDE)
def test_transforms_beside_a_colmap_model_get_seeds_that_line_up(case, copy, plain, tmp_path):
    chosen, place, same_names = MODELS_BESIDE[case]
    folder = edit_listing(copy("json"), lambda listing: listing.pop("ply_file_path"))
    model = write_colmap(tmp_path / "model", shots()[chosen], ".txt", **place)
    for number in range(1, 21) if same_names else ():  # the listing counts its photos from 0
        edit_text(
            model / MODEL / "images.txt",
            lambda text, n=number: text.replace(f" {n:03d}.png", f" {n - 1:03d}.png"),
        )
    shutil.copytree(model / "sparse", folder / "colmap/sparse")
    assert_same(read_capture(folder), read_capture(plain))


def test_a_colmap_model_of_other_cameras_gives_no_seeds(copy, tmp_path):
    folder = edit_listing(copy("json"), lambda listing: listing.pop("ply_file_path"))
    model = write_colmap(tmp_path / "model", shots()[::-1], ".bin", **ELSEWHERE)
    shutil.copytree(model / "sparse", folder / "colmap/sparse")
    capture = read_capture(folder)
    assert capture.seed_points() == (None, None)
    assert "whose cameras do not match" in log(capture)


CLOUDS = {
    "text": lambda c: (c, "red,green,blue", True),
    "floats to 1": lambda c: (c / 255, "red,green,blue"),
    "floats to 255": lambda c: (c.astype("f4"), "r,g,b"),
    "wide integers": lambda c: (c.astype("i4"), "diffuse_red,diffuse_green,diffuse_blue"),
    "16 bits": lambda c: (c.astype("u2") * 257, "red,green,blue"),
    "a splat file": lambda c: ((c / 255 - 0.5) / 0.28209479, "f_dc_0,f_dc_1,f_dc_2"),
}


@pytest.mark.parametrize("kind", CLOUDS)
def test_seed_colours_in_any_type(kind, copy, plain):
    folder, (positions, colours) = copy("json"), seed_points()
    write_cloud(folder / "pc.ply", positions, *CLOUDS[kind](colours))
    torch.testing.assert_close(
        read_capture(folder).seed_points(), read_capture(plain).seed_points()
    )


def test_each_camera_of_a_rig_gets_its_own_smaller_copies(copy):
    folder = copy("json")

    def as_a_rig(listing):
        for index, frame in enumerate(listing["frames"]):
            camera, name = ("images", "images_right")[index // 10], f"{index % 10:03d}.png"
            for each in (camera, f"{camera}_2"):
                (folder / each).mkdir(exist_ok=True)
            (folder / frame["file_path"]).rename(folder / camera / name)
            Image.new("L", (24, 24), index).save(folder / f"{camera}_2" / name)
            frame["file_path"] = f"{camera}/{name}"

    def photos():
        return read_capture(folder, downscale_factor=2, eval_mode="all").train

    edit_listing(folder, as_a_rig)
    assert [photo.read()[0].max() for photo in photos()] == list(range(20))
    shutil.rmtree(folder / "images_right_2")
    assert {(p.path.parent.name, p.shrink) for p in photos()[10:]} == {("images_right", 2)}


def test_published_test_photos_are_every_eighth_by_name(copy):
    folder = copy("txt")

    def reverse_ids(text):
        lines = [line.split(" ", 1) for line in text.splitlines() if line.endswith(".png")]
        return "".join(f"{21 - int(key)} {rest}\n\n" for key, rest in lines)

    edit_text(folder / MODEL / "images.txt", reverse_ids)
    names = [[p.path.stem for p in read_capture(folder, *p).evaluation] for p in ([], [PUBLISHED])]
    assert names == [["020", "012", "004"], ["001", "009", "017"]]


def test_published_levels_of_photos_are_bicubic(originals):
    photo = read_capture(originals["txt"], PUBLISHED).train[0]
    expected = np.array(Image.open(photo.path).resize((12, 12), Image.Resampling.BICUBIC))
    assert np.array_equal(photo.downscale(photo.read()[0], 4), expected)
    shrunk = read_capture(originals["txt"], PUBLISHED, downscale_factor=4).train[0]
    assert np.array_equal(shrunk.read()[0], expected)


# Masks

KEPT = np.ones((48, 48), bool)
KEPT[10:20, 5:30] = False
MASK_NAMES = [
    "masks/{}.png",
    "masks/{}.png.png",
    "Masks/{}.PNG",
    "mask/{}.jpg",
    "masks/{}_mask.png",
    "masks/images/{}.png",
    "images/{}.png.mask.png",
    "images/{}_mask.png",
    "images/dynamic_mask_{}.png",
]


def write_masks(folder, name, kept=KEPT):
    for photo in sorted((folder / "images").iterdir()):
        path = folder / name.format(photo.stem)
        path.parent.mkdir(parents=True, exist_ok=True)
        white = ~kept if "dynamic" in name else kept
        Image.fromarray(white.astype(np.uint8) * 255).save(path)
    return folder


@pytest.mark.parametrize("name", MASK_NAMES)
@pytest.mark.parametrize("kind", ["txt", "json"])
def test_masks_that_lie_beside_the_photos_are_used(kind, name, copy):
    capture = read_capture(folder := write_masks(copy(kind), name))
    assert all(np.array_equal(p.read()[1], KEPT) for p in capture.train + capture.evaluation)
    assert "Masks: for 20 of 20 photos" in log(capture) and "no pose" not in log(capture)
    assert read_capture(folder, find_masks=False).train[0].read()[1] is None


@pytest.mark.parametrize("name", ["cut/{}.png.png", "cut/{}.png"])
def test_masks_path_takes_colmaps_names_and_nerfstudios(name, copy):
    folder = write_masks(copy("txt"), name)
    config = replace(dataparsers["colmap"], data=folder, masks_path=folder / "cut")
    assert np.array_equal(capture_of(config).train[0].read()[1], KEPT)


def test_masks_that_fit_no_photo_are_mentioned(copy):
    capture = read_capture(write_masks(copy("txt"), "masks/other{}.png"))
    assert any(note.warning and "none is used" in note.text for note in capture.notes)


def test_masks_that_hide_everything_are_an_error(copy):
    with pytest.raises(CaptureError, match="hide every pixel of every training photo"):
        read_capture(write_masks(copy("json"), "masks/{}.png", np.zeros_like(KEPT)))


# Strays


def with_strays(folder, far=1000.0):
    """Moves camera 007 out, and adds five seed points a thousand times further still."""

    def move(listing):
        for row in listing["frames"][7]["transform_matrix"][:3]:
            row[3] *= far

    positions, colours = seed_points()
    strays = np.random.default_rng(0).normal(size=(5, 3)) * far * 1000
    write_cloud(
        folder / "pc.ply", np.vstack([positions, strays]), np.vstack([colours, colours[:5]])
    )
    return edit_listing(folder, move)


@pytest.mark.parametrize("far", [30.0, 1e3, 1e6])
def test_strays_are_named_and_change_nothing(far, copy, plain, tmp_path):
    capture, usual = read_capture(with_strays(copy("json"), far)), read_capture(plain)
    assert "1 stray camera far from the scene: images/007.png" in log(capture)
    assert "Left out 5 stray seed points" in log(capture)
    assert [p.name for p in capture.evaluation] == [p.name for p in usual.evaluation]

    def without_it(listing):
        del listing["frames"][7]
        listing["test_filenames"] = [photo.name for photo in usual.evaluation]

    never_there = edit_listing(shutil.copytree(plain, tmp_path / "never"), without_it)
    assert_same(capture, read_capture(never_there))


def test_a_capture_with_strays_trains(copy, tmp_path):
    assert true_psnr(train(with_strays(copy("json")), tmp_path)) > GOOD


@pytest.mark.parametrize("points", [True, False])
@pytest.mark.parametrize("far_cameras", [10, 4])
def test_a_long_capture_has_no_strays_and_the_lengths_of_a_short_one(far_cameras, points, copy):
    folder, (positions, colours) = copy("json"), seed_points()
    short = read_capture(folder, load_3D_points=points)

    def spread(listing):
        for frame in listing["frames"][1::2][:far_cameras]:
            frame["transform_matrix"][0][3] += 1000

    both = np.vstack([positions, positions + np.array([1000, 0, 0])])
    write_cloud(folder / "pc.ply", both, np.vstack([colours, colours]))
    long = read_capture(edit_listing(folder, spread), load_3D_points=points)
    assert len(long.train) == len(short.train) and "stray" not in log(long)
    distances = [each.viewing_distance / each.scale for each in (short, long)]
    assert distances == pytest.approx([3.8, 3.8], rel=0.1)
    assert 0.1 <= long.viewing_distance <= 100


def test_a_distant_hillside_and_a_telephoto_shot_are_no_strays(tmp_path):
    taken = list(shots())
    viewmat = taken[7].viewmat.clone()
    viewmat[2, 3] *= 30
    focal = 30 * taken[7].lens["fl_x"]
    taken[7] = replace(taken[7], viewmat=viewmat).with_lens(fl_x=focal, fl_y=focal)
    folder, (positions, colours) = write_transforms(tmp_path, taken), seed_points()
    hill = positions[:200] * 10 + np.array([300, 0, 0])
    write_cloud(
        folder / "pc.ply", np.vstack([positions, hill]), np.vstack([colours, colours[:200]])
    )
    capture = read_capture(folder)
    assert "stray" not in log(capture) and len(capture.seed_points()[0]) == 1700


def test_cameras_that_face_away_from_the_seeds_get_a_warning(copy):
    def with_opencv_axes(listing):
        for frame in listing["frames"]:
            frame["transform_matrix"] = (
                np.array(frame["transform_matrix"]) * [1, -1, -1, 1]
            ).tolist()

    capture = read_capture(edit_listing(copy("json"), with_opencv_axes))
    assert any(note.warning and "looks along -z" in note.text for note in capture.notes)


# The log


def test_the_log_says_what_was_found_and_chosen(copy):
    folder = copy("bin")
    for name in ("extra.png", "more.JPG"):
        shutil.copy(folder / "images/001.png", folder / "images" / name)
    (folder / "images/020.png").unlink()
    assert log(read_capture(folder, downscale_factor=2)).splitlines() == [
        f"Capture: the COLMAP model in {folder}/sparse/0 (binary)",
        "Data: 16 photos to train on and 3 to score (one in 8 is scored)",
        "Level 1: 24x24 for the first photo, 1/2 of the full size, shrunk in memory",
        f"Skipped 1 listed frames that are missing, such as {folder}/images/020.png",
        "Not used: 2 photos with no pose (extra.png, more.JPG)",
        "Seed points: 1,500 from points3D.bin",
    ]


def test_the_capture_is_described_before_any_photo_is_decoded(copy, tmp_path, capsys):
    for path in (folder := copy("json")).glob("images/*"):
        path.write_bytes(path.read_bytes()[:300])
    with pytest.raises((CaptureError, SystemExit)):
        train(folder, tmp_path / "outputs")
    assert "Data: 18 photos to train on" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["phone.mp4", "IMG 1.MOV", "photos/1.jpg"])
def test_a_video_or_bare_photos_get_the_command_to_run_first(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    data = name.partition("/")[0]
    with pytest.raises(SystemExit) as exit:
        typed(f"mip-splatting --data {json.dumps(data)}")
    assert "Run `aa-gaussians prepare " in str(exit.value) + "".join(capsys.readouterr())
    assert [path.name for path in tmp_path.iterdir()] == [data]
