"""Loading and saving a scene, whatever its format."""

from __future__ import annotations

import os
import struct
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from plyfile import PlyParseError
from torch import Tensor
from zstandard import ZstdError

from aa_gaussians.formats.common import SplatFileError
from aa_gaussians.formats.ply import read_ply, write_ply
from aa_gaussians.formats.sog import read_sog
from aa_gaussians.formats.spz import read_spz, write_spz
from aa_gaussians.gaussians import Gaussians

_WRITERS = {".ply": write_ply, ".spz": write_spz}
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
    return scene


def save(scene: Gaussians, path: str | Path, comments: Sequence[str] = ()) -> None:
    """Write the scene as it is, as .ply or .spz. A failure leaves an earlier file intact."""
    path = Path(path)
    scene.validate()
    try:
        if path.suffix.lower() not in _WRITERS:
            raise ValueError("the name must end in .ply or .spz")
        scene = scene.map(lambda tensor: tensor.detach().cpu())
        _check_finite(scene)
        with replacing(path) as stream:
            _WRITERS[path.suffix.lower()](scene, stream, comments)
    except ValueError as error:
        raise SplatFileError(f"{path}: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose bytes take the place of `path` only once they are all on disk."""
    path = path.resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def finite_rows(scene: Gaussians) -> Tensor:
    """Which Gaussians have only finite values, [N]."""
    finite = torch.ones(len(scene), dtype=torch.bool, device=scene.means.device)
    for tensor in scene.tensors().values():
        finite &= _finite_rows(tensor)
    return finite


def _finite_rows(tensor: Tensor) -> Tensor:
    if tensor.sum().isfinite():  # the usual case, in one pass and with no copy
        return tensor.new_ones(len(tensor), dtype=torch.bool)
    return tensor.isfinite().reshape(len(tensor), -1).all(dim=1)


def _check_finite(scene: Gaussians) -> None:
    for name, tensor in scene.tensors().items():
        bad = (~_finite_rows(tensor)).nonzero()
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
