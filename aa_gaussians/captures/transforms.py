"""transforms.json, from nerfstudio or instant-ngp, and Blender's three of them, as listings."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from aa_gaussians.captures import colmap
from aa_gaussians.captures.alignment import UNRECORDED_SWAP, similarity_between
from aa_gaussians.captures.calibration import lens_from_keys
from aa_gaussians.captures.colmap_files import ModelFiles
from aa_gaussians.captures.finder import Finder, listed_path
from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.listing import Entry, Listing, Note, Points
from aa_gaussians.captures.options import Orientation
from aa_gaussians.captures.point_clouds import read_ply_points

_SPLIT_NAMES = {"train": "train", "val": "val", "validation": "val", "test": "test"}


def list_transforms(path: Path, finder: Finder, as_listed: bool, assume_swap: bool) -> Listing:
    """`as_listed` keeps the file's order and ignores its splits, as the instant-ngp parser does."""
    keys, entries = _read(path, finder)
    folder, splits = path.parent, {}
    if not as_listed:
        entries.sort(key=lambda entry: entry.path.parts)
        for name, split in _SPLIT_NAMES.items():
            if f"{name}_filenames" in keys and split not in splits:
                splits[split] = _named(path, keys, f"{name}_filenames", entries, finder)
    if keys.get("orientation_override", "up") not in get_args(Orientation):
        raise CaptureError(f"{path} has an unknown orientation_override")
    listing = Listing(
        str(path),
        folder,
        entries,
        named_splits=splits,
        depth_unit=keys.get("integer_depth_scale"),
        orientation=None if as_listed else keys.get("orientation_override"),
        normalised=not as_listed,
        halving="never" if as_listed else "if-on-disk",
    )

    applied = np.eye(4)
    if "applied_transform" in keys:
        try:
            applied[:3] = np.array(keys["applied_transform"], np.float64)[:3]
            np.linalg.inv(np.asarray_chkfinite(applied))
        except (ValueError, TypeError, IndexError) as error:
            raise CaptureError(f"{path} has an unusable applied_transform: {error}") from error
    elif (folder / "colmap/sparse/0").exists() and (assume_swap or _was_swapped(folder, entries)):
        applied = UNRECORDED_SWAP.copy()
        listing.notes.append(Note("Exports take the axes of the model in colmap/sparse"))
    applied[:3] *= keys.get("applied_scale", 1.0)
    listing.listed_from_dataset = applied

    if keys.get("ply_file_path"):
        cloud = listed_path(folder, keys["ply_file_path"])
        listing.points = lambda: read_ply_points(finder.file(cloud) or cloud)
    elif models := colmap.models_in(folder):
        recorded = applied if "applied_transform" in keys else None
        listing.points = partial(_points_of_model, models, entries, recorded)
    return listing


def list_blender(folder: Path, finder: Finder) -> Listing:
    splits: dict[str, list[Entry]] = {}
    for name, split in _SPLIT_NAMES.items():
        path = folder / f"transforms_{name}.json"
        if split == "train" or (path.exists() and split not in splits):
            splits[split] = _read(path, finder)[1]
    return Listing(
        str(folder / "transforms_train.json"),
        folder,
        [entry for entries in splits.values() for entry in entries],
        named_splits=splits,
        background=(1.0, 1.0, 1.0),
        is_blender=True,
        normalised=False,
    )


def _read(path: Path, finder: Finder) -> tuple[dict[str, Any], list[Entry]]:
    """The keys that all frames share, and the frames."""

    def beside(name: str | None) -> Path | None:
        return listed_path(path.parent, name) if name else None

    try:
        keys = json.loads(path.read_bytes())
        frames, entries = keys.pop("frames"), []
        for frame in frames:
            name = frame["file_path"].replace("\\", "/")
            photo = finder.image(path.parent / name) or path.parent / name
            entries.append(
                Entry(
                    name,
                    photo,
                    frame.get("transform_matrix"),
                    partial(lens_from_keys, photo, keys, frame),
                    beside(frame.get("mask_path")),
                    beside(frame.get("depth_file_path") or frame.get("depth_path")),
                )
            )
        return keys, entries
    except CaptureError:
        raise
    except KeyError as error:
        raise CaptureError(f"{path} lacks the key {error}") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise CaptureError(f"{path} cannot be read as a list of frames: {error}") from error


def _named(
    path: Path, keys: dict[str, Any], key: str, entries: list[Entry], finder: Finder
) -> list[Entry]:
    names = keys[key]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CaptureError(f"{key} in {path} must be a list of file names")
    listed = (listed_path(path.parent, name) for name in names)
    photos = {finder.image(photo) or photo for photo in listed}
    chosen = [entry for entry in entries if entry.path in photos]
    if names and not chosen:
        raise CaptureError(f"{key} in {path} names none of its frames: {names[0]} is not one")
    return chosen


def _was_swapped(folder: Path, entries: list[Entry]) -> bool:
    try:
        found = similarity_between(colmap.largest(colmap.models_in(folder))[1], entries)
    except (CaptureError, IndexError):  # no usable model, and so no other axes to go back to
        return False
    return found is not None and np.allclose(found[:3, :3], UNRECORDED_SWAP[:3, :3], atol=0.01)


def _points_of_model(
    models: list[ModelFiles], entries: list[Entry], recorded: np.ndarray | None
) -> Points | Note:
    model, images, _ = colmap.largest(models)
    found = similarity_between(images, entries)
    similarity = recorded if found is None else found
    if similarity is None:
        return Note(
            f"Seed points: not taken from {model}, whose cameras do not match the listed ones",
            warning=True,
        )
    return colmap.points_of(model, similarity)
