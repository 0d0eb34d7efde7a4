"""Masks that lie beside the photos, carried into the new capture."""

from __future__ import annotations

from pathlib import Path

import torch
from PIL import Image

from aa_gaussians.captures import image_files
from aa_gaussians.captures.files import Files, Sources
from aa_gaussians.captures.finder import Finder
from aa_gaussians.captures.listing import Entry, Listing
from aa_gaussians.captures.optics import Lens
from aa_gaussians.captures.options import ReadOptions
from aa_gaussians.captures.photos import Photo

_NO_LENS = Lens(1, 1, 1, 1, 0, 0)


def masked_among(photos: list[Path], folder: Path) -> dict[Path, Sources]:
    """The files of each photo that has a mask, under any name that training would accept."""
    entries = [Entry(photo.name, photo.absolute(), None, lambda _: _NO_LENS) for photo in photos]
    listing = Listing(str(folder), folder.absolute(), entries)
    sources = Files(listing, ReadOptions(downscale_factor=1), Finder()).sources
    pairs = zip(photos, entries, strict=True)
    return {photo: sources[entry] for photo, entry in pairs if sources[entry].mask}


def save_mask(sources: Sources, path: Path, size: tuple[int, int]) -> None:
    """Upright and of the given size, as its photo now is, and black where it is left out."""
    photo = Photo(
        *(sources.image.name, sources.image, torch.eye(4), _NO_LENS),
        mask_path=sources.mask,
        mask_inverted=sources.mask_inverted,
    )
    kept = photo.read_mask()
    assert kept is not None
    with image_files.opened(sources.image) as file:
        mask = image_files.as_shown(Image.fromarray(kept), image_files.orientation_of(file))
    path.parent.mkdir(exist_ok=True)
    mask.resize(size, Image.Resampling.NEAREST).convert("L").save(path)
