"""COLMAP's database of the stills' features, and of the matches between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
import pycolmap

from aa_gaussians.prepare.pairs import Pair, likeness_of
from aa_gaussians.prepare.progress import following, stage
from aa_gaussians.prepare.stills import Still, mask_path

_WORKING_SIDE = 1600
"""Features are found at up to this size. SIFT doubles an image of about half of it or less."""
_DOUBLED_UP_TO = 1024
_MOST_FEATURES = 4096
_PEAK_THRESHOLD = 0.004
"""Lower than COLMAP's, so that plain walls and floors get features too."""
_GOOD_MATCH, _SAMPLED_MATCHES = 30, 100
_PHOTOS_FOR_A_FULL_LENS = 40


class Features:
    def __init__(self, scratch: Path, images: Path, stills: list[Still], threads: int) -> None:
        self.database, self.images, self.stills = scratch / "features.db", images, stills
        self.threads, self.tried = threads, set[Pair]()
        self.ids: list[int] = []  # each still's in the database
        self._pair_list = scratch / "pairs.txt"

    def extract(self, fisheye: bool) -> None:
        pycolmap.Database.open(self.database).close()
        cameras: dict[object, list[Still]] = {}
        for still in self.stills:
            cameras.setdefault((still.size, still.optics), []).append(still)
        with stage("Finding features", len(self.stills)) as advance:
            for stills in cameras.values():
                names, single = [still.name for still in stills], pycolmap.CameraMode.SINGLE
                reader = _reader(fisheye, len(stills), stills[0].size)
                pycolmap.import_images(self.database, self.images, single, names, reader)
                options = self._extraction(max(stills[0].size))
                for masks, group in groupby(sorted(names, key=self._masks_of), self._masks_of):
                    reader.mask_path = masks
                    for some in _batches(list(group), 4 * self.threads):
                        arguments = some, single, reader, options, pycolmap.Device.cpu
                        pycolmap.extract_features(self.database, self.images, *arguments)
                        advance(len(some))
        with pycolmap.Database.open(self.database) as database:
            ids = {image.name: image.image_id for image in database.read_all_images()}
        self.stills = [still for still in self.stills if still.name in ids]
        self.ids = [ids[still.name] for still in self.stills]

    def _masks_of(self, name: str) -> str:
        """The folder of masks, if this still has one. Given a folder, COLMAP skips any without."""
        mask = mask_path(self.images, name)
        return str(mask.parent) if mask.exists() else ""

    def _extraction(self, side: int) -> pycolmap.FeatureExtractionOptions:
        options = pycolmap.FeatureExtractionOptions()
        options.max_image_size, options.num_threads = _WORKING_SIDE, self.threads
        options.sift.first_octave = -1 if side <= _DOUBLED_UP_TO else 0
        options.sift.max_num_features, options.sift.peak_threshold = _MOST_FEATURES, _PEAK_THRESHOLD
        return options

    @cached_property
    def likeness(self) -> np.ndarray:
        with pycolmap.Database.open(self.database) as database:
            return likeness_of(
                lambda n: np.array(database.read_descriptors(self.ids[n]).data).reshape(-1, 128),
                len(self.ids),
            )

    def match(self, pairs: set[Pair], title: str) -> None:
        """All in one call, as each call indexes its photos anew, at the cost of four pairs each."""
        new = sorted(pairs - self.tried)
        self.tried |= pairs
        lines = (f"{self.stills[a].name} {self.stills[b].name}\n" for a, b in new)
        self._pair_list.write_text("".join(lines), encoding="utf-8")
        matching = pycolmap.FeatureMatchingOptions(num_threads=self.threads)
        listed = pycolmap.ImportedPairingOptions(match_list_path=self._pair_list)
        checking = pycolmap.TwoViewGeometryOptions()
        checking.ransac.random_seed = 0
        with (
            pycolmap.Database.open(self.database) as database,
            stage(title, len(new)) as advance,
            following(database.num_matched_image_pairs, advance),
        ):
            pycolmap.match_image_pairs(
                self.database, matching, listed, checking, pycolmap.Device.cpu
            )

    def matched_points(self) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Each pair that matches well: the two ids, and a sample of its matches' pixels in each."""
        with pycolmap.Database.open(self.database) as database:
            for first, second in ((self.ids[a], self.ids[b]) for a, b in sorted(self.tried)):
                if not database.exists_two_view_geometry(first, second):
                    continue
                matches = database.read_two_view_geometry(first, second).inlier_matches
                if len(matches) >= _GOOD_MATCH:
                    matches = matches[:: max(1, len(matches) // _SAMPLED_MATCHES)]
                    here = database.read_keypoints(first)[matches[:, 0], :2]
                    yield first, second, here, database.read_keypoints(second)[matches[:, 1], :2]


def _reader(fisheye: bool, photos: int, size: tuple[int, int]) -> pycolmap.ImageReaderOptions:
    """The lens to fit. Few photos cannot pin down many terms."""
    if fisheye:  # a first guess of 150 degrees across
        focal, (width, height) = max(size) / 2.6, size
        guess = f"{focal},{focal},{width / 2},{height / 2},0,0,0,0"
        return pycolmap.ImageReaderOptions(camera_model="OPENCV_FISHEYE", camera_params=guess)
    model = "OPENCV" if photos >= _PHOTOS_FOR_A_FULL_LENS else "SIMPLE_RADIAL"
    return pycolmap.ImageReaderOptions(camera_model=model)


def _batches[T](things: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (things[start : start + size] for start in range(0, len(things), size))
