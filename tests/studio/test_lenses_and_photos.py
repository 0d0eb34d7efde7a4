"""Calibrations as COLMAP and instant-ngp state them, and photos as phones save them."""

import json
import math
import struct

import numpy as np
import pillow_heif
import pycolmap
import pytest
from PIL import Image

from aa_gaussians import read_capture
from aa_gaussians.captures.colmap_files import CAMERA_MODELS
from aa_gaussians.captures.image_files import CaptureError

WIDTH, HEIGHT = 64, 48
REFUSED = {
    *("FOV", "THIN_PRISM_FISHEYE", "RAD_TAN_THIN_PRISM_FISHEYE"),
    *("SIMPLE_DIVISION", "DIVISION", "EUCM"),
}


def write_model(folder, models, binary=True):
    """One photo for each of COLMAP's camera `models`. Returns their cameras."""
    reconstruction = pycolmap.Reconstruction()
    (folder / "images").mkdir()
    for key, model in enumerate(models, 1):
        camera = pycolmap.Camera.create_from_model_name(key, model, 50.0, WIDTH, HEIGHT)
        for count, index in enumerate(camera.extra_params_idxs(), 1):
            camera.params[index] = 0.02 * (-1) ** count / count
        reconstruction.add_camera_with_trivial_rig(camera)
        pose = pycolmap.Rigid3d(pycolmap.Rotation3d(), [key, 0, 0])
        image = pycolmap.Image(name=f"{key}.png", camera_id=key, image_id=key)
        reconstruction.add_image_with_trivial_frame(image, pose)
        Image.new("RGB", (WIDTH, HEIGHT)).save(folder / "images" / image.name)
    (reconstruction.write_binary if binary else reconstruction.write_text)(folder)
    return [reconstruction.camera(key) for key in range(1, len(models) + 1)]


@pytest.mark.parametrize("binary", [True, False])
def test_colmaps_lenses_mix_in_one_model_and_project_as_in_colmap(binary, tmp_path):
    cameras = write_model(tmp_path, [name for name in CAMERA_MODELS if name not in REFUSED], binary)
    capture = read_capture(tmp_path, eval_mode="all")
    rays = np.random.default_rng(0).uniform([-0.5, -0.4, 1], [0.5, 0.4, 1], (50, 3))
    for camera, photo in zip(cameras, capture.train, strict=True):
        ours = np.column_stack(photo.lens.project(*rays.T)[:2])
        assert np.allclose(ours, camera.img_from_cam(rays), atol=1e-6), camera.model_name
    assert all(view.read()[0].size for view in capture.train_views)


@pytest.mark.parametrize("model", sorted(REFUSED))
def test_colmaps_other_lenses_are_refused_by_name(model, tmp_path):
    write_model(tmp_path, ["PINHOLE", model])
    with pytest.raises(CaptureError, match=f"2.png has COLMAP's camera model {model}, "):
        read_capture(tmp_path)


def listed(folder, name="a.png", own=None, **shared):
    """The photo of a listing of one."""
    if not any(folder.glob("a.*")):
        Image.new("RGB", (WIDTH, HEIGHT)).save(folder / name)
    frame = {"file_path": name, "transform_matrix": np.eye(4).tolist(), **(own or {})}
    (folder / "transforms.json").write_text(json.dumps({"fl_x": 50, **shared, "frames": [frame]}))
    return read_capture(folder).train[0]


def test_instant_ngps_latlong_is_a_panorama(tmp_path):
    lens = listed(tmp_path, latlong=True).lens
    column, row, _ = lens.project(*np.array([[1.0, 0, 0], [0, -1, 1]]).T)
    assert np.allclose([column, row], [[0.75 * WIDTH, WIDTH / 2], [HEIGHT / 2, HEIGHT / 4]])


@pytest.mark.parametrize(
    ("key", "value"), [("equirectangular", True), ("orthographic", True), ("ftheta_p0", 0.0)]
)
def test_instant_ngps_other_lenses_are_refused_by_name(key, value, tmp_path):
    with pytest.raises(CaptureError, match=key):
        listed(tmp_path, **{key: value})
    assert listed(tmp_path, **{key: False}).lens.is_ideal


def test_a_frames_own_angle_wins_over_the_shared_focal_lengths(tmp_path):
    lens = listed(tmp_path, own={"camera_angle_x": math.pi / 2}, fl_y=50).lens
    assert (lens.fx, lens.fy) == pytest.approx((WIDTH / 2, WIDTH / 2))


@pytest.mark.parametrize("file", ["a.jpg", "a.JPEG", "a.webp"])
def test_a_photo_listed_without_its_extension_is_found(file, tmp_path):
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / file)
    assert listed(tmp_path, "a").path == tmp_path / file


def test_a_photo_of_200_megapixels_loads_at_a_size_to_train_on(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    pixels = listed(tmp_path, "a.jpg").read()[0]
    assert pixels.shape == (765, 1020, 3) and (pixels == 90).all()


def halves(size=(WIDTH, HEIGHT)):
    image = Image.new("RGB", size, (30, 60, 200))
    image.paste((200, 120, 40), (0, 0, size[0] // 2, size[1]))
    return image


def test_heic_loads(tmp_path):
    pillow_heif.from_pillow(halves()).save(tmp_path / "a.HEIC", quality=95, chroma=444)
    assert np.abs(listed(tmp_path, "a.HEIC").read()[0] - np.array(halves(), int)).mean() < 2


def display_p3_profile():
    def fixed(*values):
        return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))

    curve = b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    white = (0.9642, 1, 0.8249)
    columns = {
        b"wtpt": white,
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    tags = {name: b"XYZ \0\0\0\0" + fixed(*column) for name, column in columns.items()}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve)
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, data in tags.items():
        table, offset = table + name + struct.pack(">II", offset, len(data)), offset + len(data)
    header = struct.pack(">I4x4s12s12x4s28x", offset, b"\4\0\0\0", b"mntrRGB XYZ ", b"acsp")
    return (header + fixed(*white)).ljust(128, b"\0") + table + b"".join(tags.values())


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.heic"])
def test_display_p3_is_converted_to_srgb(name, tmp_path):
    red = Image.new("RGB", (WIDTH, HEIGHT), (234, 51, 35))  # sRGB's purest, in Display P3
    file = pillow_heif.from_pillow(red) if name == "a.heic" else red
    file.save(tmp_path / name, quality=100, icc_profile=display_p3_profile())
    assert listed(tmp_path, name).read()[0][9, 9].tolist() == pytest.approx([255, 0, 0], abs=8)


def tagged(pixels, path, orientation):
    """Saves `pixels` so that a viewer shows them as they are."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(pixels, {1: 0, 6: 1, 3: 2, 8: 3}[orientation])
    Image.fromarray(stored).save(path, exif=exif)


@pytest.mark.parametrize(("photos", "masks"), [(1, 6), (1, 3), (6, 6), (6, 8), (6, 1), (8, 1)])
@pytest.mark.parametrize("calibrated", ["as shown", "as stored"])
def test_a_mask_with_its_own_rotation_lines_up(photos, masks, calibrated, tmp_path):
    shown = np.zeros((HEIGHT, WIDTH), np.uint8)
    shown[:20, :9] = 255
    tagged(shown, tmp_path / "a.png", photos)
    tagged(shown, tmp_path / "m.png", masks)
    w, h = (WIDTH, HEIGHT) if calibrated == "as shown" else Image.open(tmp_path / "a.png").size
    pixels, mask = listed(tmp_path, own={"mask_path": "m.png"}, w=w, h=h).read()
    assert mask.shape == (h, w) and np.array_equal(mask, pixels[..., 0] > 0)


def test_a_smaller_mask_and_depth_map_line_up_with_the_photo(tmp_path):
    millimetres = np.zeros((HEIGHT // 4, WIDTH // 4), np.uint16)
    millimetres[:3, :5] = 2500
    Image.fromarray(millimetres).save(tmp_path / "d.png")
    Image.fromarray(millimetres > 0).save(tmp_path / "m.png")
    photo = listed(tmp_path, own={"mask_path": "m.png", "depth_file_path": "d.png"})
    inside = np.zeros((HEIGHT, WIDTH), bool)
    inside[:12, :20] = True
    assert np.array_equal(photo.read()[1], inside)
    assert np.allclose(photo.read_depth(), inside * 2.5 * read_capture(tmp_path).scale)
