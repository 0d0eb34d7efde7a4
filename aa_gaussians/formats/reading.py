"""Loading a scene, whatever its format. A file is known by what it holds, not by its name."""

from __future__ import annotations

import struct
import warnings
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from zstandard import ZstdError

from aa_gaussians.formats.common import Neighbours, SplatFileError, SplatFileWarning, parse_json
from aa_gaussians.formats.gltf import read_gltf
from aa_gaussians.formats.ply import read_ply
from aa_gaussians.formats.sog import META, read_sog
from aa_gaussians.formats.spz import read_spz
from aa_gaussians.formats.streamed_sog import INDEX, read_streamed_sog
from aa_gaussians.gaussians import Gaussians, finite_rows
from aa_gaussians.method import Method, MethodName

_DAMAGE = (ValueError, ZstdError, struct.error, zipfile.BadZipFile, zlib.error)
_MOST_INFLATION, _SMALL_FILE = 100, 1 << 24
"""A SOG's images are compressed already, so a large one that zip shrinks further is not a SOG's."""


def load(path: str | Path, method: MethodName | Method | None = None, level: int = 0) -> Gaussians:
    """Read a PLY, an SPZ, a SOG or a glTF into CPU tensors.

    `method` names the method that trained it. `level` picks a level of a streamed SOG.
    """
    path = Path(path)
    try:
        with np.errstate(all="ignore"):  # what overflows is left out just below
            scene, notes = _drawable(_read(path, level))
    except _DAMAGE as error:
        raise SplatFileError(f"{path}: {error}") from error
    for note in notes:
        warnings.warn(f"{path}: {note}", SplatFileWarning, stacklevel=2)
    return scene if method is None else scene.named(method)


def non_finite(scene: Gaussians) -> str | None:
    """Where the scene has a NaN or an infinity, in words."""
    for name, tensor in scene.tensors().items():
        if tensor.sum().isfinite():  # the usual case, in one quick pass
            continue
        if len(bad := (~finite_rows([tensor])).nonzero()):
            return (
                f"non-finite values (NaN or infinity) in the {name} of {len(bad):,} of its "
                f"{len(scene):,} Gaussians, first at index {int(bad[0])}"
            )
    return None


def _drawable(scene: Gaussians) -> tuple[Gaussians, list[str]]:
    """The scene without what cannot be drawn, and a phrase for each such thing."""
    notes = []
    if found := non_finite(scene):
        finite = scene[scene.finite_rows()]
        if 2 * len(finite) < len(scene):
            raise ValueError(f"it is damaged, with {found}")
        notes.append(f"left out {len(scene) - len(finite):,} of its Gaussians: it has {found}")
        scene = finite
    if count := int(((scene.opacities < 0) | (scene.opacities > 1)).sum()):
        notes.append(f"the opacities of {count:,} of its Gaussians were brought within 0 to 1")
        scene = replace(scene, opacities=scene.opacities.clamp(0, 1))
    return scene, notes


def _read(path: Path, level: int) -> Gaussians:
    if path.is_dir():
        path = path / (INDEX if (path / INDEX).exists() else META)
        if not path.exists():
            raise ValueError(f"it is a folder with no {META} or {INDEX}, which a SOG needs")
    with path.open("rb") as stream:
        start = stream.read(256)

    def read(name: str) -> bytes:
        return (path.parent / name).read_bytes()

    if start.startswith(b"PK"):
        return _read_archive(path, level)
    is_json = path.suffix.lower() in (".json", ".gltf") or start.lstrip().startswith(b"{")
    if is_json and path.suffix.lower() != ".gltf":
        return _read_json(read, path.name, level)
    _check_no_level(level)
    if start.startswith(b"ply"):
        return read_ply(path)
    if start.startswith((b"\x1f\x8b", b"NGSP")):
        return read_spz(path.read_bytes())
    if is_json or start.startswith(b"glTF"):
        return read_gltf(path.read_bytes(), read)
    raise ValueError("it is not a PLY, SPZ, SOG or glTF file" if start else "the file is empty")


def _read_json(read: Neighbours, name: str, level: int) -> Gaussians:
    data = read(name)
    content = parse_json(data, name)
    keys = content.keys() if isinstance(content, dict) else set()
    if "lodLevels" in keys:
        return read_streamed_sog(read, name, level)
    _check_no_level(level)
    return read_gltf(data, read) if "meshes" in keys else read_sog(read, name)


def _read_archive(path: Path, level: int) -> Gaussians:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"the archive is truncated or damaged ({error})") from error
    with archive:
        inflated = sum(entry.file_size for entry in archive.infolist())
        if inflated > max(_SMALL_FILE, _MOST_INFLATION * path.stat().st_size):
            raise ValueError(f"the archive would unpack to {inflated:,} bytes, as no SOG does")
        # Zipping a folder puts everything one level down.
        paths = [name.rpartition("/") for name in archive.namelist()]
        found = [it for it in paths if it[2] == INDEX] or [it for it in paths if it[2] == META]
        if len(found) != 1:
            raise ValueError(f"a SOG archive holds one {META}; this one has {len(found)}")
        folder, slash, name = found[0]

        def read(name: str) -> bytes:
            return archive.read(folder + slash + name)

        if name == INDEX:
            return read_streamed_sog(read, name, level)
        _check_no_level(level)
        return read_sog(read, name)


def _check_no_level(level: int) -> None:
    if level != 0:
        raise ValueError(f"only a streamed SOG has levels, so it has no level {level}")
