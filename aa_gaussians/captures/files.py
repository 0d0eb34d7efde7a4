"""Which files a listing's photos are read from: smaller copies, masks and depth maps."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from aa_gaussians.captures.finder import Finder
from aa_gaussians.captures.image_files import SUFFIXES, CaptureError, opened
from aa_gaussians.captures.listing import Entry, Listing, Note, counted, examples
from aa_gaussians.captures.options import ReadOptions
from aa_gaussians.captures.photos import HUGE_PHOTO

_LONGEST_SIDE = 1600
"""nerfstudio halves photos until no side is longer."""
_COPY_FACTORS = (2, 4, 8, 16)
_LISTED_FILES = {"images": "path", "masks": "mask_path", "depths": "depth_path"}
_NOT_PHOTOS = ("mask", "depth", "normal")
"""Words in the names of other images that tools leave among the photos."""


@dataclass(frozen=True)
class Sources:
    """The files of one photo."""

    image: Path
    shrink: int  # how much more to shrink it in memory
    mask: Path | None
    mask_inverted: bool
    depth: Path | None


class Files:
    """`sources` has each entry whose photo exists, in the listing's order."""

    def __init__(
        self, listing: Listing, options: ReadOptions, finder: Finder, halve_huge: bool = True
    ) -> None:
        self._listing, self._options, self._finder = listing, options, finder
        entries = listing.entries
        self._originals = {entry: finder.file(entry.path) for entry in entries}
        self._listed = set(self._originals.values())
        self._name_counts = {
            kind: Counter(
                path.name for path in {getattr(entry, field) for entry in entries} if path
            )
            for kind, field in _LISTED_FILES.items()
        }
        self._roots = {folder: self._root_of(folder) for folder in {e.path.parent for e in entries}}
        self.downscale = int(options.downscale_factor or self._chosen_downscale(halve_huge))
        self._mask_folders = {root: self._mask_folders_of(root) for root in self._roots.values()}

        self.sources: dict[Entry, Sources] = {}
        self.found_masks = 0  # that nothing lists
        self._missing_depths: list[Path] = []
        for entry in entries:
            copy = self._copy_of(entry.path, self.downscale)
            if image := copy or self._originals[entry]:
                shrink = 1 if copy else self.downscale
                self.sources[entry] = Sources(image, shrink, *self._mask(entry), self._depth(entry))
        self.missing = sorted({entry.path for entry in entries if entry not in self.sources})
        if not self.sources:
            first = f", such as {entries[0].path}{self._where_else()}" if entries else ""
            raise CaptureError(
                f"{listing.title} lists {len(entries)} images and none exists{first}"
            )

    def notes(self) -> Iterator[Note]:
        total, sources = len(self.sources), self.sources.values()
        if missing := self.missing:
            count, first = len(missing), missing[0]
            yield Note(f"Skipped {count} listed frames that are missing, such as {first}", True)
        if unposed := self._unposed():
            yield Note(
                f"Not used: {counted(len(unposed), 'photo')} with no pose ({examples(unposed)})"
            )
        if masked := [each for each in sources if each.mask]:
            left_out = "all but their black" if masked[0].mask_inverted else "their black"
            yield Note(
                f"Masks: for {len(masked):,} of {counted(total, 'photo')}, such as "
                f"{masked[0].mask}; {left_out} pixels are left out"
            )
        elif folders := [folder for each in self._mask_folders.values() for folder in each]:
            yield Note(f"Masks: none in {folders[0]} is named after a photo, so none is used", True)
        if depths := sum(each.depth is not None for each in sources):
            yield Note(f"Depth maps: for {depths:,} of {counted(total, 'photo')}")
        if absent := self._missing_depths:
            yield Note(f"Missing: {counted(len(absent), 'depth map')}, such as {absent[0]}", True)

    def _where_else(self) -> str:
        """Only a hint, as another folder may hold the photos from before they were undistorted."""
        base, name = self._listing.folder, self._listing.entries[0].name
        if self._listing.model is None:
            return ""
        above = (parent / "images" for parent in base.parents[:3])
        for folder in (*sorted(base.glob("*/")), *above):
            if self._finder.file(folder / name):
                place = shlex.quote(os.path.relpath(folder, base))
                return f". To take them from {folder}, use `colmap --images-path {place}`"
        return ""

    def _root_of(self, folder: Path) -> Path:
        """The folder that copies and masks mirror: images/ for images/left/001.png."""
        base, photos = self._listing.folder, self._listing.photo_folder
        if photos and folder.is_relative_to(photos):
            return photos
        parts = folder.relative_to(base).parts if folder.is_relative_to(base) else ()
        return base / parts[0] if parts and parts[0] != ".." else folder

    def _copy_of(self, path: Path, factor: int, kind: str = "images") -> Path | None:
        """A ready-made smaller file, such as images_2/001.png for images/001.png."""
        if factor == 1:
            return None
        root = self._roots.get(path.parent) or self._root_of(path.parent)
        places = [Path(f"{root}_{factor}") / path.relative_to(root)]
        if self._name_counts[kind][path.name] == 1:  # nerfstudio keeps them all in one folder
            places.append(self._listing.folder / f"{kind}_{factor}" / path.name)
        copies = filter(None, map(self._finder.file, places))
        return next((copy for copy in copies if copy not in self._listed), None)

    def _chosen_downscale(self, halve_huge: bool) -> int:
        halving, entries = self._listing.halving, self._listing.entries
        first = next((entry for entry in entries if self._originals[entry]), None)
        if first is None:  # only smaller copies were kept
            kept = (n for n in _COPY_FACTORS if any(self._copy_of(e.path, n) for e in entries))
            return next(kept, 1)
        with opened(self._originals[first] or first.path) as image:
            width, height = image.size
        if halve_huge and width * height > HUGE_PHOTO:
            halving = "always"
        factor = 1
        while halving != "never" and max(width, height) / factor > _LONGEST_SIDE:
            if halving == "if-on-disk" and not self._copy_of(first.path, 2 * factor):
                break
            factor *= 2
        return factor

    def _mask_folders_of(self, root: Path) -> list[Path]:
        """Where masks for the photos under `root` would lie, if such folders exist."""
        if not self._options.find_masks or self._options.masks_path:
            return []
        base = self._listing.folder
        places = [base / name / root.name for name in ("masks", "mask")]
        if "images" in root.name:
            places.append(root.with_name(root.name.replace("images", "masks")))
        if len(set(self._roots.values())) == 1:  # else two cameras could claim one mask
            places += [base / "masks", base / "mask"]
        places += [Path(f"{place}_{self.downscale}") for place in places]
        return list(dict.fromkeys(filter(None, map(self._finder.folder, places))))

    def _named_after(self, entry: Entry, folders: Sequence[Path], *suffixes: str) -> Path | None:
        """For 001.jpg: 001.jpg.png as COLMAP names masks, 001.png as nerfstudio does, or alike."""
        within = entry.path.relative_to(self._roots[entry.path.parent])
        bare = within.with_suffix("")
        names = [f"{within}.png", f"{bare}.png", str(within), *(f"{bare}{end}" for end in suffixes)]
        places = (folder / name for folder in folders for name in names)
        files = filter(None, map(self._finder.file, places))
        return next((file for file in files if file not in self._listed), None)

    def _in_named_folder(self, entry: Entry, name: Path, *suffixes: str) -> Path | None:
        folder = self._listing.folder / name
        return self._named_after(entry, [Path(f"{folder}_{self.downscale}"), folder], *suffixes)

    def _mask(self, entry: Entry) -> tuple[Path | None, bool]:
        options, photo = self._options, self._originals[entry] or entry.path
        if options.masks_path:
            mask = self._in_named_folder(entry, options.masks_path, ".jpg", "_mask.png")
            expected = self._listing.folder / options.masks_path / f"{photo.stem}.png"
        elif entry.mask_path:
            expected = entry.mask_path
            mask = self._copy_of(expected, self.downscale, "masks") or self._finder.file(expected)
        else:
            return self._unlisted_mask(entry, photo) if options.find_masks else (None, False)
        if mask is None:
            raise CaptureError(f"{expected}, the mask of {photo.name}, is missing")
        return mask, False

    def _unlisted_mask(self, entry: Entry, photo: Path) -> tuple[Path | None, bool]:
        folders = self._mask_folders[self._roots[entry.path.parent]]
        mask = self._named_after(entry, folders, ".jpg", "_mask.png") if folders else None
        inverted = False
        if mask is None:  # RealityCapture's and Metashape's names, then instant-ngp's
            dynamic = f"dynamic_mask_{photo.stem}.png"
            for name in (f"{photo.name}.mask.png", f"{photo.stem}_mask.png", dynamic):
                file = self._finder.within(photo.parent, name)
                if file and file not in self._listed:
                    mask, inverted = file, name == dynamic
                    break
        self.found_masks += mask is not None
        return mask, inverted

    def _depth(self, entry: Entry) -> Path | None:
        if folder := self._options.depths_path:
            depth = self._in_named_folder(entry, folder, ".npy", ".tif", ".tiff")
            expected = self._listing.folder / folder / f"{entry.path.stem}.png"
        elif listed := entry.depth_path:
            depth = self._finder.file(listed) or self._copy_of(listed, self.downscale, "depths")
            expected = listed
        else:
            return None
        if depth is None:
            self._missing_depths.append(expected)
        return depth

    def _unposed(self) -> list[str]:
        """The names of images that lie among the listed photos, and are not listed."""
        used = {file for each in self.sources.values() for file in (each.mask, each.depth)}
        used |= self._listed
        return [
            name
            for folder in sorted({file.parent for file in self._listed if file})
            for name in self._finder.names_in(folder)
            if name.lower().endswith(SUFFIXES)
            and not name.startswith(".")
            and folder / name not in used
            and not any(word in name.lower() for word in _NOT_PHOTOS)
        ]
