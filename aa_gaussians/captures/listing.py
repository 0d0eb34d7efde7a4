"""What a dataset says of itself, in the same terms whichever tool wrote it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.optics import Lens
from aa_gaussians.captures.options import EvalMode, Orientation

FLIP_Y_AND_Z = np.diag([1.0, -1.0, -1.0, 1.0])
"""Between a camera's OpenCV axes and its OpenGL ones."""


class Note(NamedTuple):
    """A line for the log on what was found or chosen."""

    text: str
    warning: bool = False


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def examples(things: Sequence[object], most: int = 3) -> str:
    return ", ".join(map(str, things[:most])) + (", ..." if len(things) > most else "")


@dataclass(frozen=True)
class Points:
    positions: np.ndarray  # float64 [N, 3]
    colours: np.ndarray | None  # [N, 3] in [0, 1]
    source: str

    def moved(self, similarity: np.ndarray) -> Points:
        positions = self.positions @ similarity[:3, :3].T + similarity[:3, 3]
        return Points(positions, self.colours, self.source)

    def only(self, kept: np.ndarray) -> Points:
        colours = None if self.colours is None else self.colours[kept]
        return Points(self.positions[kept], colours, self.source)


@dataclass(eq=False)
class Entry:
    """One listed photo. Nothing in it is checked until its file is known to exist."""

    name: str
    path: Path
    matrix: Any  # camera to world with OpenGL axes, 3x4 or 4x4
    lens: Callable[[tuple[int, int]], Lens]  # given the photo's size, which some listings omit
    mask_path: Path | None = None
    depth_path: Path | None = None

    def pose(self) -> np.ndarray:
        """`matrix` as float64 [4, 4]."""
        pose = np.eye(4)
        try:
            pose[:3] = np.array(self.matrix, np.float64)[:3].reshape(3, 4)
        except (ValueError, TypeError, IndexError) as error:
            raise CaptureError(f"{self.path} has no 3x4 or 4x4 transform_matrix") from error
        if not np.isfinite(pose).all() or np.linalg.det(pose[:3, :3]) == 0:
            raise CaptureError(f"{self.path} has a singular or non-finite transform_matrix")
        # Blender multiplies a camera's axes by its object's scale, which means nothing to a view.
        pose[:3, :3] /= np.linalg.norm(pose[:3, :3], axis=0)
        return pose


@dataclass
class Listing:
    title: str  # for messages
    folder: Path
    entries: list[Entry]  # in the order in which splits are counted
    points: Callable[[], Points | Note] = lambda: Note("Seed points: the dataset has none")
    """Reads the seed points in the entries' coordinates, or says why there are none."""
    named_splits: dict[str, list[Entry]] = field(default_factory=dict)  # train, val, test
    listed_from_dataset: np.ndarray = field(default_factory=lambda: np.eye(4))
    """What was done to the poses before they were listed. Exports undo it."""
    notes: list[Note] = field(default_factory=list)
    photo_folder: Path | None = None  # where all the photos lie, if the listing says
    model: str | None = None  # which of several was chosen
    depth_unit: float | None = None
    background: tuple[float, float, float] | None = None  # behind transparent pixels
    is_blender: bool = False
    is_partial: bool = False  # it has only the split to score that was asked for

    # What nerfstudio's parser for this kind of dataset does by default.
    eval_mode: EvalMode = "fraction"
    normalised: bool = True  # turned upright, centred and scaled
    orientation: Orientation | None = None  # wins over the option
    halving: Literal["never", "if-on-disk", "always"] = "never"  # of large photos

    def __post_init__(self) -> None:
        seen: dict[str, int] = {}
        for entry in self.entries:  # a run records its split by name
            seen[entry.name] = count = seen.get(entry.name, 0) + 1
            entry.name += f" #{count}" if count > 1 else ""
