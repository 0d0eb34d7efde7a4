"""The photos of a new capture: upright files that COLMAP and any trainer can read."""

from __future__ import annotations

import math
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, ImageOps

from aa_gaussians.captures import image_files
from aa_gaussians.captures.image_files import SUFFIXES, VIDEO_SUFFIXES, CaptureError, opened
from aa_gaussians.captures.listing import counted
from aa_gaussians.prepare.masks import masked_among, save_mask
from aa_gaussians.prepare.progress import stage

_LONGEST_SIDE = 8192
"""Larger photos are shrunk, as finding features would take gigabytes for each."""
_COPIED = {"JPEG": (".jpg", ".jpeg"), "MPO": (".jpg", ".jpeg"), "PNG": (".png",)}
_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")
_MASK_NAME = re.compile(r"^dynamic_mask_|[._]mask\.png$", re.IGNORECASE)


class Still(NamedTuple):
    name: str  # of its file in the capture's images folder
    size: tuple[int, int]
    optics: tuple[object, ...] = ()  # stills of one size that agree in this share a calibration


def mask_path(images: Path, name: str) -> Path:
    """Where COLMAP, and training, look for a still's mask."""
    return images.with_name("masks") / f"{name}.png"


def save_jpeg(image: Image.Image, path: Path, **extras: object) -> None:
    image.save(path, "JPEG", quality=97, subsampling=0, **extras)


def photos_in(folder: Path) -> list[Path]:
    """The folder's own photos, or else those below it, in the order of their names' numbers."""

    def is_photo(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        aside = any(part.startswith((".", "__MACOSX")) for part in parts)
        layer = any(part.lower().startswith(("mask", "depth")) for part in parts[:-1])
        layer = layer or bool(_MASK_NAME.search(path.name))
        return path.suffix.lower() in SUFFIXES and path.is_file() and not (aside or layer)

    def natural(path: Path) -> list[str]:
        return [run.zfill(20) if run.isdigit() else run for run in re.split(r"(\d+)", str(path))]

    for pattern in ("*", "images/**/*", "**/*"):
        if photos := sorted(filter(is_photo, folder.glob(pattern)), key=natural):
            return photos
    hint = ""
    for path in sorted(folder.iterdir(), reverse=True):
        if path.suffix.lower() in VIDEO_SUFFIXES:
            hint = f". To use a video, name the file: {path}"
        elif path.suffix.lower() in _RAW_SUFFIXES:
            hint = f". First convert raw files, such as {path.name}, to JPEG"
    kinds = ", ".join(suffix[1:] for suffix in SUFFIXES)
    raise CaptureError(f"{folder} holds no photos ({kinds}){hint}")


def gather_photos(photos: list[Path], folder: Path, images: Path, threads: int) -> list[Still]:
    """Bring photos from `folder` into `images`. One that cannot be read is named and skipped."""
    stems: dict[str, str] = {}
    for photo in photos:  # COLMAP's lists of names cannot hold spaces
        stem = wanted = re.sub(r"[^\w.-]+", "_", str(photo.relative_to(folder).with_suffix("")))
        while stem.casefold() in stems:
            stem = f"{wanted}_{len(stems)}" if stem == wanted else f"{stem}_"
        stems[stem.casefold()] = stem

    masked = masked_among(photos, folder)

    def bring(photo: Path, stem: str) -> Still:
        still = _bring(photo, images, stem)
        if photo in masked:
            save_mask(masked[photo], mask_path(images, still.name), still.size)
        return still

    stills = []
    with stage("Reading photos", len(photos)) as advance:
        pool = ThreadPoolExecutor(min(threads, 4))
        try:
            pairs = zip(photos, stems.values(), strict=True)
            for job in [pool.submit(bring, photo, stem) for photo, stem in pairs]:
                try:
                    stills.append(job.result())
                except CaptureError as error:
                    print(f"Skipped: {error}", flush=True)
                advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
    if masked:
        print(f"Masks: for {counted(len(masked), 'photo')}; what they hide is not matched")
    return stills


def _bring(photo: Path, images: Path, stem: str) -> Still:
    with opened(photo) as file:
        file.load()  # a damaged one is found now, and not an hour into training
        exif = file.getexif()
        details = exif.get_ifd(ExifTags.IFD.Exif)
        optics = (
            *(str(exif.get(tag)) for tag in (ExifTags.Base.Make, ExifTags.Base.Model)),
            str(details.get(ExifTags.Base.FocalLength)),
            str(details.get(ExifTags.Base.FocalLengthIn35mmFilm)),
        )
        shrink = math.ceil(max(file.size) / _LONGEST_SIDE)
        plain = photo.suffix.lower() in _COPIED.get(file.format or "", ())
        plain &= file.mode in ("RGB", "RGBA", "L") and image_files.orientation_of(file) == 1
        size, upright = file.size, None
        if not plain or shrink > 1:
            upright = ImageOps.exif_transpose(file)
            kept = {"exif": upright.getexif(), "icc_profile": file.info.get("icc_profile")}
            upright = image_files.eight_bit(upright).reduce(shrink)
    if upright is None:
        name = stem + photo.suffix
        shutil.copyfile(photo, images / name)
    elif upright.mode == "RGBA":
        name, size = f"{stem}.png", upright.size
        upright.save(images / name, "PNG", compress_level=1, **kept)
    else:
        name, size = f"{stem}.jpg", upright.size
        save_jpeg(upright, images / name, **kept)
    return Still(name, size, optics)
