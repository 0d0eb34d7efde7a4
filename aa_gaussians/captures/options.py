"""How to read a capture. The names are those of the flags of nerfstudio's parsers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from aa_gaussians.captures.image_files import CaptureError

Kind = Literal["transforms", "instant-ngp", "blender", "colmap"]
Orientation = Literal["pca", "up", "vertical", "none"]
Centring = Literal["poses", "focus", "none"]
EvalMode = Literal["fraction", "filename", "interval", "all"]


@dataclass(frozen=True)
class ReadOptions:
    """A setting that is None is chosen as nerfstudio's parser for that kind of dataset would."""

    kind: Kind | None = None
    """By default, what the folder holds."""
    downscale_factor: int | None = None
    """How many times smaller level 1 is than the photos."""

    eval_mode: EvalMode | None = None
    """Which photos are for scoring, where the dataset does not name them."""
    train_split_fraction: float = 0.9
    eval_interval: int = 8
    hold_out_every: int | None = None
    """Score on every Nth training photo, and not on the test photos."""

    orientation_method: Orientation | None = None
    center_method: Centring | None = None
    auto_scale_poses: bool | None = None
    scale_factor: float = 1.0

    load_3D_points: bool = True
    ply_path: Path | None = None
    """Seed points to use in place of the dataset's own."""
    find_masks: bool = True
    """Use masks that lie beside the photos, though nothing lists them."""
    masks_path: Path | None = None
    depths_path: Path | None = None
    depth_unit_scale_factor: float = 1e-3

    images_path: Path = Path("images")
    """The folder that a COLMAP model's names start from."""
    colmap_path: Path | None = None
    assume_colmap_world_coordinate_convention: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "images_path", Path(self.images_path))
        choices = {
            "kind": Kind,
            "eval_mode": EvalMode,
            "orientation_method": Orientation,
            "center_method": Centring,
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in (None, *get_args(allowed)):
                raise CaptureError(f"{name} must be one of {get_args(allowed)}, not {value!r}")
        for name, least in {"downscale_factor": 1, "eval_interval": 1, "hold_out_every": 2}.items():
            if (value := getattr(self, name)) is not None and (value < least or value % 1):
                raise CaptureError(f"{name} must be a whole number from {least}, not {value}")
        for name in ("scale_factor", "depth_unit_scale_factor"):
            if not 0 < getattr(self, name) < math.inf:
                raise CaptureError(f"{name} must be positive, not {getattr(self, name)}")
        if not 0 < self.train_split_fraction <= 1:
            share = self.train_split_fraction
            raise CaptureError(f"train_split_fraction must be over 0 and at most 1, not {share}")
