"""A listing whose photos have all been moved or converted since it was written.

Its paths may be those of another computer, may repeat the images folder, or may end in .jpg where
the files are now .png.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from aa_gaussians.captures.finder import Finder
from aa_gaussians.captures.listing import Listing, Note

_PROBES = 8


def relocate(listing: Listing, finder: Finder) -> None:
    """If no listed photo exists, and the dataset's folder has them, point the entries at those."""
    entries, folder = listing.entries, listing.folder
    bases = listing.photo_folder or folder / "images", folder
    photos = _new_places([entry.path for entry in entries], bases, finder)
    if not photos:
        return
    old, new = next(pair for pair in photos.items() if pair[1].exists())
    listing.notes.append(Note(f"The photos are not where they are listed: {old} is read as {new}"))
    masks = _new_places([e.mask_path for e in entries if e.mask_path], [folder], finder)
    depths = _new_places([e.depth_path for e in entries if e.depth_path], [folder], finder)
    taken = set(photos.values())
    layers = {old: new for old, new in (masks | depths).items() if new not in taken}
    for entry in entries:
        entry.path = photos[entry.path]
        entry.mask_path = entry.mask_path and layers.get(entry.mask_path, entry.mask_path)
        entry.depth_path = entry.depth_path and layers.get(entry.depth_path, entry.depth_path)


def _new_places(paths: list[Path], bases: Sequence[Path], finder: Finder) -> dict[Path, Path]:
    """Keeps as much of the paths' ends as leads to files. Empty if none is needed, or none does."""
    if not paths or any(map(finder.file, paths)):
        return {}
    probes = paths[:: max(1, len(paths) // _PROBES)]

    def place(base: Path, path: Path, parts: int) -> Path:
        moved = base.joinpath(*path.parts[1:][-parts:])
        return finder.file(moved) or finder.image(moved.with_suffix("")) or moved

    for parts in range(max(len(path.parts) for path in probes) - 1, 0, -1):
        for base in bases:
            if any(place(base, path, parts).is_file() for path in probes):
                places = {path: place(base, path, parts) for path in paths}
                # The cameras of a rig may differ only in a part that was dropped.
                return places if len(set(places.values())) == len(places) else {}
    return {}
