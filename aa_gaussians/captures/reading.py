"""Reading a capture: recognise what a path holds, and hand it to the right reader."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from aa_gaussians.captures import colmap
from aa_gaussians.captures.capture import Capture, EvalSplit
from aa_gaussians.captures.finder import Finder
from aa_gaussians.captures.image_files import SUFFIXES, VIDEO_SUFFIXES, CaptureError
from aa_gaussians.captures.listing import Listing, Note
from aa_gaussians.captures.options import Kind, ReadOptions
from aa_gaussians.captures.point_clouds import read_ply_points
from aa_gaussians.captures.relocation import relocate
from aa_gaussians.captures.stored import StoredCapture
from aa_gaussians.captures.transforms import list_blender, list_transforms
from aa_gaussians.protocol import OURS, Protocol


def read_capture(
    path: str | os.PathLike[str],
    protocol: Protocol = OURS,
    split: EvalSplit = "test",
    stored: StoredCapture | None = None,
    **options: Any,
) -> Capture:
    """Read a COLMAP, transforms.json or Blender dataset. No photo is decoded yet.

    Args:
        path: The dataset's folder, or a JSON file of frames.
        protocol: `PUBLISHED` splits and shrinks the photos as the papers' code does.
        split: Which photos are for scoring, where the dataset has two such sets.
        stored: A run to follow: its frame and its split are used, and none is chosen.
        options: The fields of `ReadOptions`, such as `downscale_factor=2`.
    """
    settings = ReadOptions(**options)
    finder = Finder(exact=stored is not None and stored.record is None)
    listing = list_dataset(Path(path), settings, finder, protocol, stored)
    return Capture(listing, settings, split, protocol, stored, finder)


def list_dataset(
    path: Path,
    options: ReadOptions,
    finder: Finder,
    protocol: Protocol,
    stored: StoredCapture | None,
) -> Listing:
    data = Path(os.path.abspath(path))
    record = stored.record if stored else None
    format_1 = stored is not None and record is None
    kind = "colmap" if record and record["model"] and data.is_dir() else kind_of(path, options)
    if kind == "colmap":
        model = colmap.first_model(data, options) if format_1 else record and record["model"]
        by_name = protocol.test_photos == "by-name" and not format_1
        listing = colmap.list_colmap(data, options, model or None, by_name)
    elif kind == "blender":
        listing = list_blender(data, finder)
    else:
        file = data / "transforms.json" if data.is_dir() else data
        listing = list_transforms(file, finder, kind == "instant-ngp", assume_swap=format_1)

    if not format_1:
        relocate(listing, finder)
    if not options.load_3D_points:
        listing.points = lambda: Note("Seed points: none, as load-3D-points is off")
    elif cloud := options.ply_path:
        listing.points = lambda: read_ply_points(listing.folder / cloud)
    return listing


def kind_of(path: Path, options: ReadOptions) -> Kind:
    """What `path` holds. If it is no capture, the error says how to make one of it."""
    if not path.exists():
        raise CaptureError(f"{path} does not exist")
    out = shlex.quote(f"{path.absolute().stem}-capture")
    remedy = f"Run `aa-gaussians prepare {shlex.quote(str(path))} {out}`, then use --data {out}"
    if not path.is_dir():
        if path.suffix.lower() in VIDEO_SUFFIXES:
            raise CaptureError(f"{path} is a video, and training needs camera poses. {remedy}")
        if path.suffix.lower() != ".json":
            raise CaptureError(f"{path} is not a capture: give its folder, or its transforms.json")
        if options.kind in ("colmap", "blender"):
            raise CaptureError(f"{path} is a file, and a {options.kind} dataset is a folder")
        return options.kind or "transforms"
    if (found := _kind_in(path)) or options.colmap_path:
        return options.kind or found or "colmap"
    message = (
        f"{path} holds no transforms.json, no transforms_train.json, and no COLMAP model in "
        f"{', '.join(colmap.MODEL_FOLDERS[:-1])}"
    )
    if near := next(filter(_kind_in, (path.absolute().parent, *sorted(path.glob("*/")))), None):
        message += f". There is a capture in {near}"
    elif any(file.suffix.lower() in SUFFIXES for file in (*path.glob("*"), *path.glob("images/*"))):
        message += f". Its photos need camera poses. {remedy}"
    raise CaptureError(message)


def _kind_in(folder: Path) -> Kind | None:
    if (folder / "transforms.json").exists():
        return "transforms"
    if (folder / "transforms_train.json").exists():
        return "blender"
    return "colmap" if colmap.models_in(folder) else None
