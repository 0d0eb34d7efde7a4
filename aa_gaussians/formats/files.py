"""Loading and saving a scene, whatever its format."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from plyfile import PlyParseError
from zstandard import ZstdError

from aa_gaussians.atomic import replacing
from aa_gaussians.formats.common import SplatFileError, recorded_up, up_comments
from aa_gaussians.formats.ply import read_ply, write_ply
from aa_gaussians.formats.sog import read_sog
from aa_gaussians.formats.spz import read_spz, within_spz_range, write_spz
from aa_gaussians.gaussians import Gaussians, finite_rows


@dataclass(frozen=True)
class Format:
    """A format that can be written."""

    name: str
    write: Callable[[Gaussians, BinaryIO, Sequence[str]], None]
    exact: bool = False  # whether values keep float32's precision
    holds_rates: bool = False  # whether it has room for sampling rates
    within_range: Callable[[Gaussians], tuple[Gaussians, list[str]]] = lambda scene: (scene, [])


FORMATS = {
    ".ply": Format("PLY", write_ply, exact=True, holds_rates=True),
    ".spz": Format("SPZ", write_spz, within_range=within_spz_range),
}
_DAMAGE = (ValueError, PlyParseError, ZstdError, struct.error, zipfile.BadZipFile, zlib.error)


def load(path: str | Path) -> Gaussians:
    """Read a PLY, an SPZ, or a SOG (an archive, a folder or its meta.json), in its own axes."""
    path = Path(path)
    try:
        with np.errstate(all="ignore"):  # what overflows is reported just below
            scene = _read(path)
        _check_finite(scene)
    except _DAMAGE as error:
        raise SplatFileError(f"{path}: {error}") from error
    up = recorded_up(path)
    return scene if up is None else replace(scene, up=tuple(up.tolist()))


def format_of(path: str | Path) -> Format:
    """The format that a file of this name is written in."""
    for ending, found in FORMATS.items():
        if Path(path).name.lower().endswith(ending):
            return found
    raise SplatFileError(f"{path}: the name must end in one of {', '.join(FORMATS)}")


def within_range(scene: Gaussians, path: str | Path) -> tuple[Gaussians, list[str]]:
    """The nearest scene that the file's format holds, and a phrase for each kind of value moved."""
    return format_of(path).within_range(scene)


def save(scene: Gaussians, path: str | Path, comments: Sequence[str] = ()) -> None:
    """Write the scene in the format that the name gives. A failure leaves an earlier file."""
    with replacing(Path(path)) as stream:
        _write(scene, path, stream, comments)


def encode(scene: Gaussians, path: str | Path) -> bytes:
    """Exactly the bytes that `save` would write."""
    stream = io.BytesIO()
    _write(scene, path, stream, ())
    return stream.getvalue()


def _write(scene: Gaussians, path: str | Path, stream: BinaryIO, comments: Sequence[str]) -> None:
    kind = format_of(path)
    scene.validate()
    scene = scene.map(lambda tensor: tensor.detach().cpu())
    if scene.up is not None:
        comments = [*up_comments(scene.up), *comments]
    try:
        _check_finite(scene)
        kind.write(scene, stream, comments)
    except ValueError as error:
        raise SplatFileError(f"{path}: {error}") from error


def _check_finite(scene: Gaussians) -> None:
    for name, tensor in scene.tensors().items():
        bad = (~finite_rows([tensor])).nonzero()
        if len(bad):
            raise ValueError(
                f"non-finite values (NaN or infinity) in the {name} of {len(bad):,} of its "
                f"{len(scene):,} Gaussians, first at index {int(bad[0])}"
            )


def _read(path: Path) -> Gaussians:
    if path.is_dir():
        return read_sog(lambda name: (path / name).read_bytes())
    with path.open("rb") as stream:
        start = stream.read(4)
    if start.startswith(b"ply"):
        return read_ply(path)
    if start.startswith((b"\x1f\x8b", b"NGSP")):
        return read_spz(path.read_bytes())
    if start.startswith(b"PK"):
        return _read_archive(path)
    if path.suffix.lower() == ".json":
        return read_sog(lambda name: path.with_name(name).read_bytes(), path.name)
    raise ValueError("it is not a PLY, SPZ or SOG file" if start else "the file is empty")


def _read_archive(path: Path) -> Gaussians:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"the archive is truncated or damaged ({error})") from error
    with archive:
        # Zipping a folder puts everything one level down.
        metas = [name for name in archive.namelist() if name.split("/")[-1] == "meta.json"]
        if len(metas) != 1:
            raise ValueError(f"a SOG archive holds one meta.json; this one has {len(metas)}")
        return read_sog(lambda name: archive.read(metas[0].removesuffix("meta.json") + name))
