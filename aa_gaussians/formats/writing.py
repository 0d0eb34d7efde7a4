"""Saving a scene in the format that a file's name gives. No value is clamped or dropped."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

from torch import Tensor

from aa_gaussians.atomic import replace_files, replacing
from aa_gaussians.formats.common import RangeError, SplatFileError
from aa_gaussians.formats.compressed_ply import COMPRESSED_RANGES, write_compressed_ply
from aa_gaussians.formats.gltf import write_glb, write_gltf
from aa_gaussians.formats.ply import write_ply
from aa_gaussians.formats.ranges import Ranges
from aa_gaussians.formats.reading import non_finite
from aa_gaussians.formats.sog import META
from aa_gaussians.formats.sog_writer import sog_files, write_sog
from aa_gaussians.formats.spz import SPZ_RANGES, write_spz
from aa_gaussians.formats.streamed_sog import INDEX, streamed_sog_files
from aa_gaussians.gaussians import Gaussians

SpzVersion = Literal[3, 4]


@dataclass(frozen=True)
class Format:
    """A format that can be written: as one file by `write`, or else as the several `files`."""

    name: str
    write: Callable[[Gaussians, BinaryIO], None] | None = None
    files: Callable[[Gaussians], dict[str, bytes]] | None = None
    exact: bool = False  # whether values keep float32's precision
    holds_rates: bool = False  # whether it has room for sampling rates
    ranges: Ranges = field(default_factory=Ranges)


FORMATS = {
    ".compressed.ply": Format("compressed PLY", write_compressed_ply, ranges=COMPRESSED_RANGES),
    ".ply": Format("PLY", write_ply, exact=True, holds_rates=True),
    ".spz": Format("SPZ", write_spz, ranges=SPZ_RANGES),
    ".sog": Format("SOG", write_sog),
    ".glb": Format("glTF", write_glb, exact=True),
    ".gltf": Format("glTF", write_gltf, exact=True),
    META: Format("SOG", files=sog_files),
    INDEX: Format("streamed SOG", files=lambda scene: streamed_sog_files([scene])),
}
"""By how a file's name ends. PlayCanvas knows the last two only by these whole names."""


def format_of(path: str | Path) -> Format:
    """The format that a file of this name is written in."""
    name = Path(path).name
    for ending, found in FORMATS.items():
        if name.lower().endswith(ending) if found.write else name == ending:
            return found
    endings = ", ".join(ending for ending, found in FORMATS.items() if found.write)
    raise SplatFileError(f"{path}: the name must end in one of {endings}, or be {META} or {INDEX}")


def within_range(scene: Gaussians, path: str | Path) -> tuple[Gaussians, list[str]]:
    """The nearest scene that the file's format holds, and a phrase for each kind of value moved."""
    return format_of(path).ranges.nearest(scene)


def save(scene: Gaussians, path: str | Path, *, spz_version: SpzVersion = 4) -> None:
    """Write the scene in the format that the name gives. A failure leaves an earlier file."""
    kind, path = format_of(path), Path(path)
    with _naming(path):
        scene = _writable(scene, kind)
        if kind.files is not None:
            replace_files(path.parent, kind.files(scene))
            return
        with replacing(path) as stream:
            _write(scene, kind, stream, spz_version)


def encode(scene: Gaussians, path: str | Path, *, spz_version: SpzVersion = 4) -> bytes:
    """Exactly the bytes that `save` would write, for a format that is one file."""
    kind, stream = format_of(path), io.BytesIO()
    with _naming(path):
        _write(_writable(scene, kind), kind, stream, spz_version)
    return stream.getvalue()


def save_levels(levels: Sequence[Gaussians], path: str | Path) -> None:
    """Write levels of detail, the finest first, as a streamed SOG. `path` is its lod-meta.json."""
    path = Path(path)
    with _naming(path):
        if path.name != INDEX:
            raise ValueError(f"the index of a streamed SOG must be named {INDEX}")
        files = streamed_sog_files([_writable(level, FORMATS[INDEX]) for level in levels])
        replace_files(path.parent, files)


def _write(scene: Gaussians, kind: Format, stream: BinaryIO, spz_version: int) -> None:
    if kind.write is None:
        raise ValueError("it is one of several files, so it can only be saved")
    if kind.write is write_spz:
        write_spz(scene, stream, spz_version)
    else:
        kind.write(scene, stream)


def _writable(scene: Gaussians, kind: Format) -> Gaussians:
    """The scene on the CPU, if the format holds every value of it."""
    scene.validate()
    scene = scene.map(Tensor.detach).to("cpu")
    if found := non_finite(scene):
        raise ValueError(found)
    if (scene.scales < 0).any():
        raise ValueError("the scene has negative scales. They are sizes, not their logarithms")
    if scene.sampling_rates is not None and not kind.holds_rates:
        raise ValueError(f"{kind.name} has no room for sampling rates; bake the 3D filter in first")
    if notes := kind.ranges.nearest(scene)[1]:
        raise RangeError(
            f"{kind.name} cannot hold {' or '.join(notes)}. A .sog or a .ply holds any colour and "
            "size, and formats.within_range gives the nearest scene that this format holds"
        )
    return scene


@contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        kind = RangeError if isinstance(error, RangeError) else SplatFileError
        raise kind(f"{path}: {error}") from error
