"""What a run keeps of its capture, so that it reads the dataset again as it did the first time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from torch import Tensor

from aa_gaussians.captures.pyramid import Filter


class Record(TypedDict):
    """The choices that were made in reading. Checkpoints hold this, so its keys stay."""

    splits: dict[str, list[str]]  # the names of the photos in train, val and test
    viewmats: Tensor  # [N, 4, 4], of the training photos
    listed_from_dataset: list[list[float]]
    model: str | None  # which COLMAP model
    images_path: str
    downscale: int  # of the photos there
    found_masks: bool  # masks that nothing listed were used
    filter: Filter


@dataclass(frozen=True)
class StoredCapture:
    """A dataset's point p lies at scale * (transform @ [p, 1]) in the run's frame.

    A checkpoint of format 1 has no `record`. Its dataset is read by the rules of its time: the
    first COLMAP model and not the largest, split by id, only listed masks, file names spelt
    exactly, strays kept and colour profiles ignored.
    """

    transform: Tensor  # float64 [3, 4]
    scale: float
    viewmats: Tensor  # [V, 4, 4], of the training views
    record: Record | None

    @staticmethod
    def of(state: Mapping[str, Any]) -> StoredCapture:
        """From a checkpoint's state."""
        viewmats = state["cameras"]["viewmats"]
        return StoredCapture(state["transform"], state["scale"], viewmats, state.get("capture"))
