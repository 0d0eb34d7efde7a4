"""The one description of a capture that training, scoring and the viewers work from."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from aa_gaussians.captures.files import Files
from aa_gaussians.captures.finder import Finder
from aa_gaussians.captures.image_files import CaptureError, opened
from aa_gaussians.captures.lengths import Sights
from aa_gaussians.captures.listing import FLIP_Y_AND_Z, Entry, Listing, Note, counted, examples
from aa_gaussians.captures.options import ReadOptions
from aa_gaussians.captures.photos import Photo, fitted_to_file
from aa_gaussians.captures.placement import stock_frame
from aa_gaussians.captures.pyramid import Filter
from aa_gaussians.captures.splits import Splits, split
from aa_gaussians.captures.stored import Record, StoredCapture
from aa_gaussians.captures.survey import Survey, survey
from aa_gaussians.captures.views import View, views_of
from aa_gaussians.protocol import OURS, Protocol

EvalSplit = Literal["val", "test"]

_ORDINARY_DISTANCES = (0.1, 100.0)
"""The near plane and the viewers suit these. Any other viewing distance is scaled to 1."""
_UNPLACED = torch.eye(4)


class Capture:
    """Photos to train on and to score, placed in the frame that the model is trained in.

    A dataset's point p lies at `scale * (transform @ [p, 1])` in that frame.
    """

    def __init__(
        self,
        listing: Listing,
        options: ReadOptions,
        eval_split: EvalSplit = "test",
        protocol: Protocol = OURS,
        stored: StoredCapture | None = None,
        finder: Finder | None = None,
    ) -> None:
        self._listing, self._options, self._stored = listing, options, stored
        self._record = record = stored.record if stored else None
        self._format_1 = stored is not None and record is None
        self.is_blender, self.background = listing.is_blender, listing.background
        self._files = files = self._find_files(options, finder or Finder(self._format_1))
        self.missing, self.downscale = files.missing, files.downscale
        self._filter = self._choose_filter(protocol)

        entries = list(files.sources)
        self._poses = poses = np.array([entry.pose() for entry in entries])
        self._unplaced = [self._photo_of(entry) for entry in entries]
        if len(entries) > 1 and not np.ptp(poses[:, :3, 3], axis=0).any():
            raise CaptureError(f"the cameras of {listing.title} all stand in one place: no depth")

        self._choices: list[Note] = []
        self._splits, self._split_rule = self._split(entries, options)
        if record:
            listing.listed_from_dataset = np.array(record["listed_from_dataset"])
        self._frame = self._stored_frame(stored) if stored else self._new_frame(entries, options)
        self._unit = float(np.cbrt(abs(np.linalg.det(self._frame))))  # a listed 1 in the model
        similarity = (self._frame @ listing.listed_from_dataset)[:3]
        self.scale = (
            stored.scale if stored else float(np.cbrt(abs(np.linalg.det(similarity[:, :3]))))
        )
        self.transform = stored.transform if stored else torch.from_numpy(similarity / self.scale)

        photos = dict(zip(entries, self._placed(options), strict=True))
        self.train = [photos[entry] for entry in self._splits["train"]]
        self.evaluation = [photos[entry] for entry in self._splits[eval_split]]
        if not self.train:
            raise CaptureError(f"{listing.title} has no images to train on")
        if _all_masked(self.train):
            raise CaptureError(
                f"the masks, such as {self.train[0].mask_path}, hide every pixel of every "
                "training photo. A mask is black where the photo is to be left out."
            )

    @cached_property
    def train_views(self) -> list[View]:
        return views_of(self.train)

    @cached_property
    def eval_views(self) -> list[View]:
        """Refused if the scores would mean nothing, as the dataset is no longer the run's."""
        if self._moved:
            raise CaptureError(self._moved)
        return views_of(self.evaluation)

    @property
    def viewing_distance(self) -> float:
        """The median distance from the cameras to what they see, in the model's units."""
        return self._survey.distance * self._unit

    def seed_points(self) -> tuple[Tensor | None, Tensor | None]:
        """Positions in the model's frame, and colours in [0, 1], where the dataset has them."""
        if self._survey.points is None:
            return None, None
        points = self._survey.points.moved(self._frame)
        colours = None if points.colours is None else torch.from_numpy(points.colours).float()
        return torch.from_numpy(points.positions).float(), colours

    @cached_property
    def notes(self) -> list[Note]:
        """What was found and what was chosen, for the top of a log."""
        first, factor = self.train[0], self.downscale
        size = f"Level 1: {first.lens.width}x{first.lens.height} for the first photo"
        if factor > 1:
            way = "shrunk in memory" if first.shrink > 1 else f"read from {first.path.parent.name}"
            size += f", 1/{factor} of the full size, {way}"
        photos = f"{counted(len(self.train), 'photo')} to train on and {len(self.evaluation):,}"
        hidden = bool(self.evaluation) and _all_masked(self.evaluation)
        return [
            Note(f"Capture: {self._listing.title}"),
            *self._listing.notes,
            Note(f"Data: {photos} to score ({self._split_rule})"),
            Note(size),
            *self._files.notes(),
            *([Note("The masks hide all of the photos to score", True)] if hidden else []),
            *self._survey.notes,
            *self._choices,
            *([Note(self._moved, warning=True)] if self._moved else []),
        ]

    def record(self) -> Record | None:
        """What `StoredCapture` needs, besides the frame, to read the dataset this way again."""
        if self._stored:
            return self._record
        return Record(
            splits={name: [entry.name for entry in each] for name, each in self._splits.items()},
            viewmats=torch.stack([photo.viewmat for photo in self.train]),
            listed_from_dataset=self._listing.listed_from_dataset.tolist(),
            model=self._listing.model,
            images_path=self._options.images_path.as_posix(),
            downscale=self.downscale,
            found_masks=self._files.found_masks > 0,
            filter=self._filter,
        )

    def _find_files(self, options: ReadOptions, finder: Finder) -> Files:
        record = self._record
        if record:
            same_photos = record["images_path"] == options.images_path.as_posix()
            factor = options.downscale_factor or (record["downscale"] if same_photos else None)
            options = replace(options, downscale_factor=factor, find_masks=record["found_masks"])
        elif self._format_1:
            options = replace(options, find_masks=False)
        files = Files(self._listing, options, finder, halve_huge=not self._format_1)
        if record and record["found_masks"] and not files.found_masks:
            folder = self._listing.folder
            raise CaptureError(f"the run was trained with masks, which {folder} no longer holds")
        return files

    def _choose_filter(self, protocol: Protocol) -> Filter:
        if self._record:
            return self._record["filter"]
        if protocol.levels == "averages":
            return "average"
        return "truncated" if self.is_blender or self._format_1 else "bicubic"

    def _photo_of(self, entry: Entry) -> Photo:
        sources = self._files.sources[entry]
        with opened(sources.image) as file:
            smaller = self.downscale // sources.shrink
            lens = entry.lens((file.width * smaller, file.height * smaller))
            terms = lens.fx, lens.fy, lens.cx, lens.cy, *lens.radial, *lens.tangential
            if not all(map(math.isfinite, terms + lens.rational)):
                raise CaptureError(f"{entry.path} has a non-finite calibration")
            if min(lens.fx, lens.fy, lens.width, lens.height) <= 0:
                raise CaptureError(
                    f"{entry.path} has an unusable camera: {lens.width}x{lens.height} pixels, "
                    f"with focal lengths {lens.fx} and {lens.fy}"
                )
            photo = Photo(
                *(entry.name, sources.image, _UNPLACED, lens, sources.shrink),
                mask_path=sources.mask,
                mask_inverted=sources.mask_inverted,
                depth_path=sources.depth,
                filter=self._filter,
                to_srgb=not self._format_1,
            )
            return fitted_to_file(photo, file)

    @cached_property
    def _survey(self) -> Survey:
        """Made on first use, since scoring and rendering a stored run need no seed points."""
        lenses = (photo.lens for photo in self._unplaced)
        intrinsics = np.array([(n.fx, n.fy, n.cx, n.cy, n.width, n.height) for n in lenses])
        return survey(Sights.of(self._poses @ FLIP_Y_AND_Z, intrinsics), self._listing.points)

    def _split(self, entries: list[Entry], options: ReadOptions) -> tuple[Splits, str]:
        if self._record:
            by_name = {entry.name: entry for entry in entries}
            splits = {
                part: [by_name[name] for name in names if name in by_name]
                for part, names in self._record["splits"].items()
            }
            if self._listing.is_partial:
                splits = split(self._listing, entries, options)[0] | {"train": splits["train"]}
            if splits["train"]:  # else this is another dataset, given for its cameras
                return splits, "as the run recorded them"
        splits, rule = split(self._listing, entries, options, keep_named_out=not self._format_1)
        if self._stored:
            return splits, rule
        # Strays leave after the split, so that every other photo stays where it would have been.
        strays = [entries[index] for index in np.flatnonzero(self._survey.strays)]
        if strays:
            names = examples([entry.name for entry in strays], most=10)
            text = f"Left out {counted(len(strays), 'stray camera')} far from the scene: {names}"
            self._choices.append(Note(text, warning=True))
        gone = set(strays)
        return {part: [e for e in each if e not in gone] for part, each in splits.items()}, rule

    def _new_frame(self, entries: list[Entry], options: ReadOptions) -> np.ndarray:
        counts = ~self._survey.strays
        if not self._listing.normalised and (trained := self._listing.named_splits.get("train")):
            counts = counts & np.isin([e.name for e in entries], [e.name for e in trained])
        frame = stock_frame(self._listing, self._poses[counts if counts.any() else ...], options)
        distance = self._survey.distance * np.cbrt(np.linalg.det(frame))
        if not _ORDINARY_DISTANCES[0] <= distance <= _ORDINARY_DISTANCES[1]:
            frame[:3] /= distance
            self._choices.append(
                Note(
                    f"Scale: {1 / distance:.3g} times the parser's, which would have left the "
                    f"cameras {distance:.3g} from what they see"
                )
            )
        return frame

    def _stored_frame(self, stored: StoredCapture) -> np.ndarray:
        from_dataset = np.eye(4)
        from_dataset[:3] = stored.scale * stored.transform.double().numpy(force=True)
        return from_dataset @ np.linalg.inv(self._listing.listed_from_dataset)

    def _placed(self, options: ReadOptions) -> list[Photo]:
        poses = self._frame @ self._poses @ FLIP_Y_AND_Z
        to_camera = poses[:, :3, :3].swapaxes(1, 2) / self._unit
        viewmats = np.tile(np.eye(4, dtype=np.float32), (len(poses), 1, 1))
        viewmats[:, :3] = np.concatenate([to_camera, -to_camera @ poses[:, :3, 3:]], axis=2)
        depth_unit = self.scale * (self._listing.depth_unit or options.depth_unit_scale_factor)
        return [
            replace(photo, viewmat=torch.from_numpy(viewmat.copy()), depth_unit=depth_unit)
            for photo, viewmat in zip(self._unplaced, viewmats, strict=True)
        ]

    @cached_property
    def _moved(self) -> str | None:
        """Says so if a stored run's dataset now gives other poses than it was trained on."""
        if self._stored is None:
            return None
        saved = self._record["viewmats"] if self._record else self._stored.viewmats
        now = torch.stack([photo.viewmat for photo in self.train]).flatten(1).numpy()
        gaps = KDTree(saved.flatten(1).numpy(force=True)).query(now)[0]
        moved = gaps > 1e-3 * (1 + np.abs(now).max(axis=1))
        if not moved.any():
            return None
        return (
            f"{self._listing.title} has changed since the run was trained: "
            f"{counted(moved.sum(), 'training pose')} of {len(now):,} now differ, such as that of "
            f"{self.train[moved.argmax()].name}"
        )


def _all_masked(photos: list[Photo]) -> bool:
    return not any((mask := photo.read_mask()) is None or mask.any() for photo in photos)
