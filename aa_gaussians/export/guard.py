"""Keeping an export off files that cannot be made again."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

_HEADER_BYTES = 1 << 16
_LISTING_DEPTH = 3
"""A dataset's listing is looked for this many folders above a file that it might name."""


def check_replaceable(output: Path, keep: Iterable[Path] = ()) -> None:
    """Refuse to write over one of `keep`, a dataset's seed points, or any point cloud or mesh.

    The last two are told from the files alone, so they hold for a dataset that has been moved.
    """
    if not output.is_file():
        return
    if _is_among(output, keep):
        reason = "this scene was made from it"
    elif _is_among(output, _listed_seeds(output)):
        reason = "a dataset lists it as its seed points"
    elif _is_plain_ply(output):
        reason = "it is a point cloud or a mesh, such as a dataset's seed points"
    else:
        return
    raise ValueError(f"{output} would be overwritten, and {reason}. Choose another name.")


def _is_among(file: Path, others: Iterable[Path]) -> bool:
    return any(other.is_file() and file.samefile(other) for other in others)


def _listed_seeds(near: Path) -> Iterator[Path]:
    """The seed files of the transforms.json listings, of any name, in the folders above a file."""
    if near.suffix.lower() != ".ply":
        return
    folders = {*near.absolute().parents[:_LISTING_DEPTH], *near.resolve().parents[:_LISTING_DEPTH]}
    for listing in (file for folder in folders for file in folder.glob("*.json")):
        try:
            content = listing.read_bytes() if listing.is_file() else b""
            if b'"ply_file_path"' in content:
                yield listing.parent / json.loads(content)["ply_file_path"].replace("\\", "/")
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue  # it is somebody else's JSON


def _is_plain_ply(file: Path) -> bool:
    with file.open("rb") as stream:
        header, ended, _ = stream.read(_HEADER_BYTES).partition(b"end_header")
    is_splat = b"rot_0" in header or b"packed_rotation" in header
    return header.startswith(b"ply") and bool(ended) and not is_splat
