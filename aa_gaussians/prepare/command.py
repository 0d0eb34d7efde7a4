"""`aa-gaussians prepare`: its stages in order, and what it tells the user."""

from __future__ import annotations

import os
import shlex
import tempfile
from pathlib import Path

import cv2
import psutil
import pycolmap

from aa_gaussians.captures.image_files import SUFFIXES, CaptureError
from aa_gaussians.prepare.features import Features
from aa_gaussians.prepare.levelling import level
from aa_gaussians.prepare.parallax import share_with_parallax
from aa_gaussians.prepare.poses import Solution, match_likely_pairs, reconstruct
from aa_gaussians.prepare.stills import Still, gather_photos, photos_in
from aa_gaussians.prepare.video import extract_frames

_FEWEST = 3
_MOST_POSED = 0.9
_HARDLY_ANY_PARALLAX, _LITTLE_PARALLAX = 0.03, 0.3  # shares of the matching pairs
_BYTES_PER_THREAD = 1e9
_NO_PARALLAX = (
    "has no parallax: the camera stood still or turned on the spot, or it saw only something flat. "
    "Depth comes from seeing things from different places, so walk around the subject"
)
_ADVICE = (
    "Move slowly, keep about two thirds of each view in the next, and keep things with texture in "
    "view: blank walls, glass, blur and whatever moves give nothing to match"
)


def prepare(
    source: Path,
    output: Path,
    frames: int | None = None,
    fisheye: bool = False,
    threads: int | None = None,
) -> None:
    """Write `output`/images and `output`/sparse/0. If it fails, nothing is left behind."""
    _check(source, output, frames, threads)
    photos = photos_in(source) if source.is_dir() else None
    threads = threads or _default_threads()
    cv2.setNumThreads(threads)
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    place = output if output.is_dir() else output.parent
    with tempfile.TemporaryDirectory(prefix=".prepare-", dir=place) as name:
        scratch = Path(name)
        (images := scratch / "images").mkdir()
        if photos is None:
            stills = extract_frames(source, images, frames, threads)
        else:
            stills = gather_photos(photos, source, images, threads)
        thing = "frames" if photos is None else "photos"
        if len(stills) < _FEWEST:
            raise CaptureError(
                f"{source} has {len(stills)} usable {thing}. "
                f"Poses take at least {_FEWEST}, and a good scene takes dozens"
            )
        features = Features(scratch, images, stills, threads)
        features.extract(fisheye)
        match_likely_pairs(features, is_video=photos is None)
        solution = _posed(source, features, thing)
        level(solution.models[0])
        (scratch / "sparse/0").mkdir(parents=True)
        solution.models[0].write(scratch / "sparse/0")
        output.mkdir(exist_ok=True)
        for part in ("images", "masks", "sparse"):
            if (scratch / part).exists():
                (scratch / part).rename(output / part)
    _report(solution, stills, thing, output)


def _check(source: Path, output: Path, frames: int | None, threads: int | None) -> None:
    if not source.exists():
        raise CaptureError(f"{source} does not exist")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise CaptureError(f"{output} already exists. Name a new or an empty folder")
    if source.is_file() and source.suffix.lower() in SUFFIXES:
        raise CaptureError(f"{source} is one photo. Name the folder that holds them all")
    if frames is not None and source.is_dir():
        raise CaptureError("--frames is for a video. Of a folder, every photo is used")
    for flag, value, least in (("--frames", frames, _FEWEST), ("--threads", threads, 1)):
        if value is not None and value < least:
            raise CaptureError(f"{flag} must be {least} or more, not {value}")


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, int(psutil.virtual_memory().available / _BYTES_PER_THREAD)))


def _posed(source: Path, features: Features, thing: str) -> Solution:
    parallax = share_with_parallax(features)
    if parallax is None:
        raise CaptureError(f"no two {thing} of {source} show the same thing clearly. {_ADVICE}")
    if parallax > _HARDLY_ANY_PARALLAX and (solution := reconstruct(features)).models:
        return solution
    if parallax < _LITTLE_PARALLAX:
        raise CaptureError(f"{source} {_NO_PARALLAX}")
    raise CaptureError(f"none of the {len(features.stills)} {thing} got a pose. {_ADVICE}")


def _report(solution: Solution, stills: list[Still], thing: str, output: Path) -> None:
    model, *others = solution.models
    posed = {model.image(key).name for key in model.reg_image_ids()}
    print(
        f"{len(posed)} of {len(stills)} {thing} got a pose, with {model.num_points3D():,} seed "
        f"points and a mean error of {model.compute_mean_reprojection_error():.2f} pixels"
    )
    if left := [still.name for still in stills if still.name not in posed]:
        print(f"No pose: {', '.join(left[:8])}{', ...' if len(left) > 8 else ''}")
    if len(posed) < _MOST_POSED * len(stills):
        if sizes := [str(other.num_reg_images()) for other in others]:
            print(f"Groups of {', '.join(sizes)} {thing} fit together, but not with the rest.")
        more = ", or keep more frames with --frames" if thing == "frames" else ""
        print(f"The scene will lack what only those show. Capture it again{more}. {_ADVICE}.")
    if not solution.is_consistent:
        print(
            f"Some poses may be wrong: {solution.pairs - solution.agreeing} of the "
            f"{solution.pairs} pairs that match contradict them. Repeated patterns, mirrors and "
            "things that moved cause this. If the scene comes out doubled, capture it with more "
            "overlap."
        )
    print(f"To train:\nns-train mip-splatting --data {shlex.quote(str(output))}")
