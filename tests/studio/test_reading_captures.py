"""What reaches training from each kind of dataset, and the error for each that cannot be used."""

import shutil
from dataclasses import replace
from pathlib import Path

import captures
import numpy as np
import pytest
import torch
from captures import edit_listing, shots, wide_shots, write_colmap, write_transforms
from nerfstudio.configs.dataparser_configs import dataparsers
from PIL import Image

from aa_gaussians.captures.image_cache import ImageCache
from aa_gaussians.captures.photos import CaptureError
from aa_gaussians.captures.views import views_of
from aa_gaussians.demo.scene import trace
from aa_gaussians.studio.capture import capture_of
from aa_gaussians.studio.dataset import PhotoDataset

AS_LISTED = {"orientation_method": "none", "center_method": "none", "auto_scale_poses": False}


def read(folder, parser="nerfstudio-data", hold_out=None, **flags):
    config = replace(dataparsers[parser], data=folder, **flags)
    if parser == "nerfstudio-data":
        config.load_3D_points = True
    return capture_of(config, hold_out_every=hold_out)


@pytest.fixture
def copy(plain, tmp_path):
    return Path(shutil.copytree(plain, tmp_path / "copy"))


@pytest.mark.parametrize(
    "parser", ["nerfstudio-data", "instant-ngp-data", "blender-data", "colmap"]
)
def test_poses_splits_and_transform_are_the_stock_parsers(parser, tmp_path):
    if parser == "colmap":
        write_colmap(tmp_path, shots(), ".bin", "colmap/sparse/0")
    elif parser == "blender-data":
        captures.write_blender(tmp_path)
    else:
        applied = [[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0]]
        extra = {"applied_transform": applied} if parser == "nerfstudio-data" else {}
        write_transforms(tmp_path, shots(), **shots()[0].lens, **extra)
    capture = read(tmp_path, parser)
    for split, photos in {"train": capture.train, "test": capture.evaluation}.items():
        stock = replace(dataparsers[parser], data=tmp_path).setup().get_dataparser_outputs(split)
        ours = PhotoDataset(photos, capture)
        assert ours.image_filenames == stock.image_filenames
        for name in ("camera_to_worlds", "fx", "fy", "cx", "cy", "width", "height"):
            expected = getattr(stock.cameras, name)
            torch.testing.assert_close(getattr(ours.cameras, name), expected, check_dtype=False)
        torch.testing.assert_close(capture.transform.float(), stock.dataparser_transform)
        assert capture.scale == pytest.approx(stock.dataparser_scale)


def _lens(width, height, focal, **more):
    centre = {"cx": width / 2 + 3.2, "cy": height / 2 - 2.1}
    return {"w": width, "h": height, "fl_x": focal, "fl_y": focal * 1.03, **centre, **more}


PANORAMA = {"w": 480, "h": 240, "fl_x": 240, "fl_y": 240, "cx": 240, "cy": 120}
LENSES = {
    "barrel": (_lens(201, 151, 110, k1=-0.2, k2=0.05, p1=0.01, p2=-0.008), 0.3, 1),
    "pincushion": (_lens(201, 151, 110, k1=0.15, k3=0.02, k4=0.01), 0.3, 1),
    "narrow fisheye": (_lens(160, 140, 110, camera_model="OPENCV_FISHEYE", k1=0.05), 0.3, 1),
    "fisheye": (_lens(260, 260, 80, camera_model="OPENCV_FISHEYE", k1=-0.03, k2=0.004), 0.9, 5),
    "panorama": (PANORAMA | {"camera_model": "EQUIRECTANGULAR"}, 3.0, 6),
}


@pytest.mark.parametrize("name", LENSES)
def test_a_resampled_view_shows_what_its_pinhole_camera_sees(name, tmp_path):
    lens, turn, faces = LENSES[name]
    shot = wide_shots(lens, turn=turn)[7]
    write_transforms(tmp_path, [shot], lambda s, path: Image.fromarray(s.rgba()).save(path))
    views = views_of(read(tmp_path, **AS_LISTED).train)
    assert len(views) == faces

    def error(shift):
        total = 0.0
        for view in views:
            image, mask = view.read()
            K = view.camera.K + torch.tensor([[0, 0, shift[0]], [0, 0, shift[1]], [0, 0, 0]])
            truth = trace(replace(view.camera, K=K), samples=2).numpy()
            seen = image[..., :3] / 255 * (image[..., 3:] / 255) - truth[..., :3] * truth[..., 3:]
            total += np.square(seen[... if mask is None else mask]).sum()
        return total

    aligned = error((0, 0))
    assert all(error(shift) > 1.2 * aligned for shift in [(0.3, 0.3), (-0.3, -0.3)])
    assert error((2, 2)) > 10 * aligned
    assert faces > 1 or "fisheye" in name or views[0].read()[1] is None


def test_missing_frames_are_skipped_and_counted(copy, tmp_path):
    colmap = write_colmap(tmp_path / "colmap", shots(), ".txt")
    blender = captures.write_blender(tmp_path / "blender")
    for folder, images, eval_views in [
        (copy, "images", 0),
        (colmap, "images", 0),
        (blender, "train", 3),
    ]:
        lost = sorted((folder / images).iterdir())[:3]
        for path in lost:
            path.unlink()
        capture = read(folder)
        assert [path.stem for path in capture.missing] == [path.stem for path in lost]
        assert len(capture.train) + len(capture.evaluation) == 17 + eval_views


def test_fox_has_17_missing_frames_and_door_is_halved_in_memory(shared):
    fox, door = read(shared / "data/fox"), read(shared / "data/door")
    assert (len(fox.train), len(fox.evaluation), len(fox.missing)) == (45, 5, 17)
    assert door.train[0].read()[0].shape == (968, 648, 3)
    assert door.train[0].lens.fx == pytest.approx(2435.38 / 2)


def test_downscales_come_from_the_dataset_or_from_memory_and_are_never_written(copy):
    before = sorted(copy.rglob("*"))
    made = read(copy, downscale_factor=5).train[0]
    assert sorted(copy.rglob("*")) == before
    assert made.read()[0].shape == (9, 9, 3)
    assert made.lens.cx == pytest.approx(24 / 5)  # the last three columns are dropped
    (copy / "images_5").mkdir()
    for path in (copy / "images").iterdir():
        Image.new("RGB", (10, 10), "red").save(copy / "images_5" / path.name)
        path.unlink()
    kept = read(copy, downscale_factor=5).train[0]
    assert kept.read()[0][0, 0].tolist() == [255, 0, 0]
    assert kept.lens.cx == pytest.approx(5)  # the whole frame was resized


def test_a_photo_stored_sideways_is_turned_as_its_exif_says(tmp_path):
    def sideways(shot, path):
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(np.rot90(shot.rgb())).save(path, exif=exif)

    taken = [shot.with_lens(w=40) for shot in shots()[:2]]
    photo = read(write_transforms(tmp_path, taken, sideways)).train[0]
    assert np.array_equal(photo.read()[0], taken[0].rgb())


def test_a_listing_saved_on_windows_reads_the_same(copy, plain):
    text = (copy / "transforms.json").read_text().replace("images/", r".\\images\\")
    (copy / "transforms.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert [p.path.name for p in read(copy).train] == [p.path.name for p in read(plain).train]


def test_named_splits_are_followed_when_some_of_their_files_are_missing(copy, tmp_path):
    names = [f"{n:03d}.png" for n in range(1, 8)]
    splits = {"train": names[:5], "test": names[5:]}
    lists = {f"{k}_filenames": [f"images/{name}" for name in v] for k, v in splits.items()}
    colmap = write_colmap(tmp_path / "colmap", shots(), ".txt")
    for split, chosen in splits.items():
        (colmap / f"{split}_list.txt").write_text("\n".join(chosen))
    for folder in (edit_listing(copy, lambda listing: listing.update(lists)), colmap):
        (folder / "images/002.png").unlink()
        capture = capture_of(replace(dataparsers["nerfstudio-data"], data=folder), "val")
        assert [p.path.stem for p in capture.train] == ["001", "003", "004", "005"]
        assert [p.path.stem for p in capture.evaluation] == ["006", "007"]


def test_held_out_views_leave_the_training_set(plain):
    everything, split = read(plain), read(plain, hold_out=6)
    held = [photo.path for photo in split.evaluation]
    assert held == [photo.path for photo in everything.train][3::6]
    assert len(split.train) == 15 and not {photo.path for photo in split.train} & set(held)


def test_an_old_ns_process_data_folder_gets_its_points_without_a_prompt(tmp_path):
    model = write_colmap(tmp_path / "model", shots(), ".bin") / "sparse"
    folder = write_transforms(tmp_path / "data", shots(), points=False)
    shutil.copytree(model, folder / "colmap/sparse")

    def as_it_listed_them(listing):  # with the model's names, and axes swapped without a word
        shutil.rmtree(folder / "images")
        shutil.copytree(tmp_path / "model/images", folder / "images")
        for number, frame in enumerate(listing["frames"], 1):
            pose = np.array(frame["transform_matrix"])[[1, 0, 2, 3]] * [[1], [1], [-1], [1]]
            frame.update(file_path=f"images/{number:03d}.png", transform_matrix=pose.tolist())

    edit_listing(folder, as_it_listed_them)
    before = (folder / "transforms.json").read_bytes()
    capture = read(folder, **AS_LISTED)
    points, _ = capture.seed_points()
    assert capture.transform[:, :3].tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, -1]]
    expected = captures.seed_points()[0][:, [1, 0, 2]] * (1, 1, -1)
    assert np.allclose(points, expected, atol=1e-5)
    assert (folder / "transforms.json").read_bytes() == before


def test_any_other_parser_is_used_as_it_is(plain, tmp_path):
    stock = replace(dataparsers["nerfstudio-data"], data=plain).setup().get_dataparser_outputs()
    arrays = {
        name: getattr(stock.cameras, name).numpy()
        for name in (
            "fx",
            "fy",
            "cx",
            "cy",
            "height",
            "width",
            "camera_to_worlds",
            "camera_type",
            "distortion_params",
        )
    }
    names = [str(path) for path in stock.image_filenames]
    for split in ("train", "val", "test"):
        np.savez(
            tmp_path / f"{split}.npz",
            image_filenames=names,
            cameras=arrays,
            scene_box=stock.scene_box.aabb.numpy(),
        )
    ours, same = read(tmp_path, "minimal-parser").train[4], read(plain).train[4]
    assert ours.path == same.path and ours.lens.fx == pytest.approx(same.lens.fx)
    torch.testing.assert_close(ours.viewmat, same.viewmat)


def _frame(**changes):
    return lambda folder: edit_listing(folder, lambda listing: listing["frames"][0].update(changes))


def _write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def _truncate(folder):
    path = folder / "images/000.png"
    path.write_bytes(path.read_bytes()[:300])


def _all_in_one_place(listing):
    for frame in listing["frames"]:
        frame["transform_matrix"] = np.eye(4).tolist()


FAULTS = {
    r"copy does not exist": shutil.rmtree,
    r"holds no transforms.json": lambda folder: (folder / "transforms.json").unlink(),
    r"transforms.json cannot be read as a list of frames": _write("transforms.json", b'{"fra'),
    r"transforms.json lacks the key 'frames'": _write("transforms.json", b"{}"),
    r"lists 20 images and none exists": lambda folder: shutil.rmtree(folder / "images"),
    r"000.png cannot be read as an image": _write("images/000.png", b"not an image"),
    r"000.png cannot be read as an image: .*truncated": _truncate,
    r"000.png is 48x48, but its camera is for 64x48": _frame(w=64),
    r"000.png has a singular or non-finite": _frame(transform_matrix=[[float("nan")] * 4] * 4),
    r"000.png has no 3x4 or 4x4": _frame(transform_matrix=[1, 2, 3]),
    r"000.png has no focal length": _frame(fl_x=0, fl_y=0),
    r"000.png has an unusable camera": _frame(fl_x=-5),
    r"000.png has a non-finite calibration": _frame(k1=float("inf")),
    r"000.png has a calibration that is not numbers": _frame(cx="middle"),
    r"000.png has a camera of type VR180_L": _frame(camera_model="VR180_L"),
    r"000.png has the unknown camera_model 'FOV'": _frame(camera_model="FOV"),
    r"gone.png, the mask of 000.png, is missing": _frame(mask_path="gone.png"),
    r"pc.ply cannot be read as a point cloud": _write("pc.ply", b"ply\nformat"),
    r"all stand in one place": lambda folder: edit_listing(folder, _all_in_one_place),
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_unusable_dataset_gets_an_error_that_names_the_cause(message, copy):
    FAULTS[message](copy)
    with pytest.raises(CaptureError, match=message):
        capture = read(copy)
        capture.seed_points()
        views_of(capture.train)[0].read()


def test_a_damaged_colmap_model_is_named(tmp_path):
    model = write_colmap(tmp_path, shots(), ".bin") / "sparse/0/images.bin"
    model.write_bytes(model.read_bytes()[:100])
    with pytest.raises(CaptureError, match="sparse/0 is not a usable COLMAP model"):
        read(tmp_path)


def test_the_cache_keeps_to_its_budget_and_serves_the_same_images(plain):
    views, cpu = views_of(read(plain).train), torch.device("cpu")
    one_view = 48 * 48 * 3 + 24 * 24 * 3
    small, whole = (
        ImageCache(views, [1, 2], cpu, budget=4 * one_view),
        ImageCache(views, [1, 2], cpu),
    )
    for index in range(len(views)):
        assert torch.equal(small.get(index, 2).image, whole.get(index, 2).image)
    kept = [small.get(n, 1).image is small.get(n, 1).image for n in range(len(views))]
    assert sum(kept) == 4 and whole.complete and not small.complete
