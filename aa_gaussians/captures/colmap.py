"""A COLMAP model beside its photos, as a listing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from aa_gaussians.captures.colmap_files import ColmapCamera, ColmapImage, ModelFiles
from aa_gaussians.captures.finder import listed_path
from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.listing import FLIP_Y_AND_Z, Entry, Listing, Note, Points, counted
from aa_gaussians.captures.optics import Lens
from aa_gaussians.captures.options import ReadOptions
from aa_gaussians.captures.point_clouds import read_ply_points

MODEL_FOLDERS = ("colmap/sparse/0", "sparse/0", "sparse", ".")
_Z_UP = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
"""COLMAP's first camera, and so its world, tends to have y down."""
_PERSPECTIVE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
_FISHEYE = (
    "SIMPLE_FISHEYE",
    "FISHEYE",
    "SIMPLE_RADIAL_FISHEYE",
    "RADIAL_FISHEYE",
    "OPENCV_FISHEYE",
)
_SPLIT_FILES = {"train": "train", "val": "val", "validation": "val", "test": "test"}


def models_in(data: Path, named: Path | None = None) -> list[ModelFiles]:
    """Every model in the usual places, or else in the `named` one, in order of precedence."""
    if named is None:
        folders = [data / name for name in MODEL_FOLDERS]
        others = [*data.glob("colmap/sparse/*/"), *data.glob("sparse/*/"), data / "colmap/sparse"]
    else:
        folders, others = [data / named], list((data / named).glob("*/"))

    def within(folders: list[Path]) -> list[ModelFiles]:
        every = (ModelFiles(folder, suffix) for folder in folders for suffix in (".txt", ".bin"))
        return [model for model in every if model.path("cameras").is_file()]

    models = within(folders)
    return models if named and models else models + within(sorted(set(others) - set(folders)))


def largest(models: Sequence[ModelFiles]) -> tuple[ModelFiles, list[ColmapImage], list[Note]]:
    """The model with the most photos, its photos, and a word on the others."""
    whole = [model for model in models if model.path("images").is_file()] or list(models)
    images = {model: model.images() for model in whole}
    best = whole[0]
    if len(whole) > 1:
        best = max(whole, key=lambda model: (len(images[model]), model.has_points()))
    notes = [
        Note(f"Not used: the model in {model}, of {counted(len(images[model]), 'photo')}")
        for model in whole
        if model != best
    ]
    return best, images[best], notes


def poses_of(images: Sequence[ColmapImage]) -> np.ndarray:
    """Camera to world with OpenGL axes, [N, 4, 4]. An image with no rotation gets NaN."""
    table = np.array([image.pose for image in images]).reshape(-1, 7)
    usable = np.isfinite(table).all(axis=1) & table[:, :4].any(axis=1)
    poses = np.tile(np.eye(4), (len(table), 1, 1))
    poses[~usable] = np.nan
    if usable.any():
        to_world = Rotation.from_quat(table[usable][:, [1, 2, 3, 0]]).inv()
        poses[usable, :3, :3] = to_world.as_matrix()
        poses[usable, :3, 3] = -to_world.apply(table[usable, 4:])
    return poses @ FLIP_Y_AND_Z


def points_of(model: ModelFiles, similarity: np.ndarray) -> Points | Note:
    """The model's own points, or else those of a file that can belong to no other model."""
    other = ModelFiles(model.folder, ".bin" if model.suffix == ".txt" else ".txt")
    for files in (model,) if other.path("images").is_file() else (model, other):
        if files.has_points():
            positions, colours = files.points()
            return Points(positions, colours / 255, files.path("points3D").name).moved(similarity)
    if (cloud := model.folder / "points3D.ply").is_file():  # as 3DGS and dense tools leave it
        return read_ply_points(cloud).moved(similarity)
    return Note(f"Seed points: the model in {model} has none", warning=True)


def list_colmap(data: Path, options: ReadOptions, model: str | None, by_name: bool) -> Listing:
    """`model` names the one to read, as `Listing.model` does. By default it is the largest."""
    models = models_in(data, options.colmap_path)
    if model is not None:
        models = [each for each in models if _name_of(each, data) == model]
    if not models:
        place = model or options.colmap_path or ", ".join(MODEL_FOLDERS[:-1])
        raise CaptureError(f"{data} holds no COLMAP model in {place}")
    chosen, images, notes = largest(models)
    if by_name:
        images.sort(key=lambda image: image.name)
    world = _Z_UP if options.assume_colmap_world_coordinate_convention else np.eye(4)
    cameras, folder, entries = chosen.cameras(), data / options.images_path, []
    for image, pose in zip(images, world @ poses_of(images), strict=True):
        path = listed_path(folder, image.name)
        lens = partial(_lens, path, cameras.get(image.camera))
        entries.append(Entry(image.name.replace("\\", "/"), path, pose, lens))
    return Listing(
        f"the COLMAP model in {chosen}",
        data,
        entries,
        partial(points_of, chosen, world),
        _named_splits(data, folder, entries),
        listed_from_dataset=world,
        notes=notes,
        photo_folder=folder,
        model=_name_of(chosen, data),
        eval_mode="interval",
        halving="always",
    )


def first_model(data: Path, options: ReadOptions) -> str | None:
    """The model that comes first, whatever its size."""
    return next((_name_of(model, data) for model in models_in(data, options.colmap_path)), None)


def _name_of(model: ModelFiles, data: Path) -> str:
    path = model.path("cameras")
    return (path.relative_to(data) if path.is_relative_to(data) else path).as_posix()


def _named_splits(data: Path, folder: Path, entries: list[Entry]) -> dict[str, list[Entry]]:
    splits: dict[str, list[Entry]] = {}
    for stem, split in _SPLIT_FILES.items():
        if split in splits or not (path := data / f"{stem}_list.txt").is_file():
            continue
        lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        named = {listed_path(folder, line.strip()) for line in lines if line.strip()}
        splits[split] = [entry for entry in entries if entry.path in named]
        if named and not splits[split]:
            raise CaptureError(
                f"{path} names none of the model's photos, such as {entries[0].name}"
            )
    return splits


def _lens(path: Path, camera: ColmapCamera | None, _: tuple[int, int]) -> Lens:
    if camera is None:
        raise CaptureError(f"{path} has a camera that the COLMAP model does not list")
    model, width, height, values = camera
    if model == "EQUIRECTANGULAR":
        return Lens.panorama(width, height)
    if model not in _PERSPECTIVE + _FISHEYE:
        raise CaptureError(
            f"{path} has COLMAP's camera model {model}, a lens that training does not have; "
            "`colmap image_undistorter` converts the capture to one that it does"
        )
    fx, fy = (values.get(name, values.get("f", 0.0)) for name in ("fx", "fy"))
    k1, k2, k3, k4, k5, k6 = (values.get(f"k{n}", 0.0) for n in range(1, 7))
    k1, is_rational = values.get("k", k1), model == "FULL_OPENCV"
    return Lens(
        *(width, height, fx, fy, values["cx"], values["cy"]),
        projection="fisheye" if model in _FISHEYE else "pinhole",
        radial=(k1, k2, k3, 0.0 if is_rational else k4),
        tangential=(values.get("p1", 0.0), values.get("p2", 0.0)),
        rational=(k4, k5, k6) if is_rational else (),
    )
