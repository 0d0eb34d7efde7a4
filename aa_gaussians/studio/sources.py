"""nerfstudio's parsers, run on a listing that has been made fit for them.

They fail on a missing file, round poses to float32 before centring them, prompt, and write
downscaled copies into the dataset. So each is given only the frames that exist, moved near the
origin, at full size; it chooses the splits and the frame of reference as it always does.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nerfstudio.data.dataparsers.base_dataparser import DataParserConfig, DataparserOutputs
from nerfstudio.data.dataparsers.blender_dataparser import BlenderDataParserConfig
from nerfstudio.data.dataparsers.colmap_dataparser import (
    MAX_AUTO_RESOLUTION,
    ColmapDataParser,
    ColmapDataParserConfig,
)
from nerfstudio.data.utils import colmap_parsing_utils as colmap

from aa_gaussians.captures.photos import CaptureError, opened
from aa_gaussians.studio.frames import Downscale, Frame, distant_origin

Points = tuple[np.ndarray, np.ndarray | None]  # float64 [N, 3], and colours in [0, 1]

_EVAL_SPLITS = {"val": ("val", "validation", "test"), "test": ("test", "val", "validation")}
"""A dataset that names only one split to score on has it serve for both."""
_OLD_APPLIED_TRANSFORM = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0]]
"""What ns-process-data did to a COLMAP model before it began to record that."""


class Source:
    """A dataset of any other kind, which its parser reads unaided."""

    def __init__(self, config: DataParserConfig) -> None:
        self.config = config
        self.frames: dict[Path, Frame] = {}
        self.missing: list[Path] = []
        self.downscale = Downscale()
        self.origin = np.zeros(3)  # subtracted from the listed poses
        self.listed_from_dataset = np.eye(4)  # what was done to the poses before they were listed

    def parse(self, split: str) -> DataparserOutputs | None:
        """The parser's outputs, or None where the dataset has no such split."""
        return self.config.setup().get_dataparser_outputs(split)

    def points(self) -> Points | None:
        """Seed points in the listing's coordinates, where the parser is not left to load them."""
        return None

    def _admit(self, frames: list[Frame], listing: Path) -> list[Frame]:
        found = {id(frame) for frame in frames if self.downscale.finds(frame)}
        if not found:
            first = f", such as {frames[0].path}" if frames else ""
            raise CaptureError(f"{listing} lists {len(frames)} images and none exists{first}")
        self.missing += [frame.path for frame in frames if id(frame) not in found]
        present = [frame for frame in frames if id(frame) in found]
        if not self.frames:
            positions = np.array([frame.pose()[:3, 3] for frame in present])
            scaled = getattr(self.config, "auto_scale_poses", False)  # by 1 / their spread
            if (scaled or len(present) > 1) and not np.ptp(positions, axis=0).any():
                raise CaptureError(f"the cameras of {listing} all stand in one place: no depth")
            self.origin = distant_origin(positions)
        self.frames.update((frame.path, frame) for frame in present)
        return present

    def _entries(self, frames: Iterable[Frame]) -> list[dict[str, Any]]:
        entries = []
        for frame in frames:
            pose = frame.pose()
            pose[:3, 3] -= self.origin
            entries.append({"file_path": str(frame.path), "transform_matrix": pose.tolist()})
        return entries

    def _parse_listing(self, name: str, listing: dict, split: str, **changes: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_text(json.dumps(listing))
            config = replace(self.config, data=Path(folder), **changes)
            return config.setup().get_dataparser_outputs(split)


_NO_LENS = {"fl_x": 1.0, "fl_y": 1.0, "cx": 1.0, "cy": 1.0, "w": 2, "h": 2, "k1": 0.0}
"""Given to the parsers, which know fewer ways to state a lens than `Frame.lens` does."""


class TransformsSource(Source):
    """transforms.json, from ns-process-data or instant-ngp."""

    def __init__(self, config: DataParserConfig) -> None:
        super().__init__(config)
        path = config.data if config.data.suffix == ".json" else config.data / "transforms.json"
        self._folder = path.parent
        self._meta, frames = _read_listing(path)
        self._old_model = self._folder / "colmap/sparse/0"
        if hasattr(config, "downscale_factor"):
            factor = config.downscale_factor or self._largest_copy(frames)
            self.downscale = Downscale(int(factor), self._copy_of)
        self._present = self._admit(frames, path)
        old = _OLD_APPLIED_TRANSFORM if self._old_model.exists() else np.eye(4)
        applied = np.array(self._meta.get("applied_transform", old))[:3]
        self.listed_from_dataset[:3] = applied * self._meta.get("applied_scale", 1.0)

    def _copy_of(self, path: Path, factor: int, is_mask: bool) -> Path:
        return self._folder / f"{'masks' if is_mask else 'images'}_{factor}" / path.name

    def _largest_copy(self, frames: list[Frame]) -> int:
        """nerfstudio's choice: halve while the image is too large and a halved copy exists."""
        first = next((frame.path for frame in frames if frame.path.is_file()), None)
        factor = 1
        while (
            first and _too_large(first, factor) and self._copy_of(first, 2 * factor, False).exists()
        ):
            factor *= 2
        return factor

    def parse(self, split: str) -> DataparserOutputs | None:
        listing = {**_NO_LENS, "frames": self._entries(self._present)}
        if "orientation_override" in self._meta:
            listing["orientation_override"] = self._meta["orientation_override"]
        keys = [f"{name}_filenames" for name in _EVAL_SPLITS.get(split, [split])]
        if key := next((key for key in keys if key in self._meta), None):
            named = (_listed_file(self._folder, name) for name in self._meta[key])
            listing[f"{split}_filenames"] = [str(path) for path in named if path in self.frames]
        elif split != "train" and "train_filenames" in self._meta:
            return None
        changes = {"downscale_factor": 1, "load_3D_points": False}
        changes = {name: value for name, value in changes.items() if hasattr(self.config, name)}
        return self._parse_listing("transforms.json", listing, split, **changes)

    def points(self) -> Points | None:
        if not getattr(self.config, "load_3D_points", True):
            return None
        if "ply_file_path" in self._meta:
            return _ply_points(_listed_file(self._folder, self._meta["ply_file_path"]))
        return _colmap_points(self._old_model, self.listed_from_dataset)


class BlenderSource(Source):
    """transforms_train.json, and transforms_val.json or transforms_test.json."""

    config: BlenderDataParserConfig

    def parse(self, split: str) -> DataparserOutputs | None:
        folder = self.config.data
        paths = [folder / f"transforms_{name}.json" for name in _EVAL_SPLITS.get(split, [split])]
        path = next((path for path in paths if path.exists()), paths[0])
        if split != "train" and not path.exists():
            return None
        frames = self._admit(_read_listing(path)[1], path)
        entries = self._entries(frames)
        for entry in entries:
            if not entry["file_path"].endswith(".png"):
                raise CaptureError(f"{entry['file_path']}: a Blender dataset's images must be .png")
            entry["file_path"] = entry["file_path"].removesuffix(".png")
        listing = {"camera_angle_x": 1.0, "frames": entries}
        with opened(frames[0].path):  # the parser reads it, and would not name it on failure
            return self._parse_listing(f"transforms_{split}.json", listing, split, ply_path=None)

    def points(self) -> Points | None:
        name = self.config.ply_path
        return _ply_points(self.config.data / name) if name else None


class ColmapSource(Source):
    """A COLMAP model, text or binary, beside its images."""

    config: ColmapDataParserConfig

    def __init__(self, config: ColmapDataParserConfig) -> None:
        super().__init__(config)
        self._model = config.data / config.colmap_path
        try:
            self._meta = ColmapDataParser(config)._get_all_images_and_cameras(self._model)
        except Exception as error:  # the readers check nothing, so a bad model raises anything
            raise CaptureError(f"{self._model} is not a usable COLMAP model: {error!r}") from error
        frames = [
            Frame(
                Path(entry["file_path"]), entry, entry.get("mask_path") and Path(entry["mask_path"])
            )
            for entry in self._meta["frames"]
        ]
        first = next((frame.path for frame in frames if frame.path.is_file()), None)
        factor = int(config.downscale_factor or 1)
        while not config.downscale_factor and first and _too_large(first, factor):
            factor *= 2
        self.downscale = Downscale(factor, self._copy_of)
        self._present = self._admit(frames, self._model)
        self.listed_from_dataset[:3] = self._meta.get("applied_transform", np.eye(4)[:3])

    def _copy_of(self, path: Path, factor: int, is_mask: bool) -> Path:
        masks = self.config.masks_path
        folder = self.config.data / (masks if is_mask and masks else self.config.images_path)
        return folder.with_name(f"{folder.name}_{factor}") / path.relative_to(folder)

    def parse(self, split: str) -> DataparserOutputs | None:
        names = _EVAL_SPLITS.get(split, [split])
        listed = [name for name in names if (self.config.data / f"{name}_list.txt").exists()]
        if not listed and (self.config.data / "train_list.txt").exists():
            return None
        frames = [{**entry, **_NO_LENS} for entry in self._entries(self._present)]
        config = replace(self.config, downscale_factor=1, load_3D_points=False)
        parser = _ListedColmapParser(config, frames, self.missing)
        return parser.get_dataparser_outputs(listed[0] if listed else split)

    def points(self) -> Points | None:
        wanted = self.config.load_3D_points
        return _colmap_points(self._model, self.listed_from_dataset) if wanted else None


class _ListedColmapParser(ColmapDataParser):
    def __init__(
        self, config: ColmapDataParserConfig, frames: list[dict], missing: list[Path]
    ) -> None:
        super().__init__(config)
        self._frames, self._missing = frames, missing

    def _get_all_images_and_cameras(self, recon_dir: Path) -> dict[str, Any]:
        return {"frames": self._frames, "camera_model": "OPENCV"}

    def _get_image_indices(self, image_filenames: list[Path], split: str) -> np.ndarray:
        if not (self.config.data / f"{split}_list.txt").exists():
            return super()._get_image_indices(image_filenames, split)
        indices = super()._get_image_indices(image_filenames + self._missing, split)
        return indices[indices < len(image_filenames)]


def _too_large(image_path: Path, factor: int) -> bool:
    with opened(image_path) as image:
        return max(image.size) / factor > MAX_AUTO_RESOLUTION


def _read_listing(path: Path) -> tuple[dict[str, Any], list[Frame]]:
    try:
        meta = json.loads(path.read_bytes())
        shared = {key: value for key, value in meta.items() if key != "frames"}
        return meta, [
            Frame(
                _listed_file(path.parent, entry["file_path"]),
                shared | entry,
                entry.get("mask_path") and _listed_file(path.parent, entry["mask_path"]),
            )
            for entry in meta["frames"]
        ]
    except KeyError as error:
        raise CaptureError(f"{path} lacks the key {error}") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise CaptureError(f"{path} cannot be read as a list of frames: {error}") from error


def _listed_file(folder: Path, name: str) -> Path:
    """Listings made on Windows have backslashes, and Blender's leave out the extension."""
    path = folder / name.replace("\\", "/")
    with_extension = Path(f"{path}.png")
    return with_extension if not path.is_file() and with_extension.is_file() else path


def _ply_points(path: Path) -> Points | None:
    import plyfile  # nerfstudio reads these with open3d, which takes seconds to import

    try:
        vertices = plyfile.PlyData.read(path)["vertex"].data
        positions = np.column_stack([vertices[axis] for axis in "xyz"]).astype(np.float64)
    except (OSError, ValueError, KeyError, plyfile.PlyParseError) as error:
        raise CaptureError(f"{path} cannot be read as a point cloud: {error}") from error
    if "red" not in vertices.dtype.names:
        return positions, None
    colours = np.column_stack([vertices[channel] for channel in ("red", "green", "blue")])
    return positions, colours / (np.iinfo(colours.dtype).max if colours.dtype.kind == "u" else 1)


def _colmap_points(model: Path, transform: np.ndarray) -> Points | None:
    readers = {
        "points3D.bin": colmap.read_points3D_binary,
        "points3D.txt": colmap.read_points3D_text,
    }
    for name, read in readers.items():
        if (model / name).exists():
            try:
                points = read(model / name).values()
            except Exception as error:  # as for the model itself
                raise CaptureError(f"{model / name} cannot be read: {error!r}") from error
            positions = np.array([point.xyz for point in points]).reshape(-1, 3)
            colours = np.array([point.rgb for point in points]).reshape(-1, 3) / 255
            return positions @ transform[:3, :3].T + transform[:3, 3], colours
    return None
