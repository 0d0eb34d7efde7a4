"""The Gaussian-splat PLY: log scales, logit opacities, and SH one colour channel at a time."""

from __future__ import annotations

import io
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from plyfile import PlyData, PlyElement, PlyParseError
from scipy.special import expit

from aa_gaussians.formats.comments import FLAT_MARKER, OURS, comments_of, described, our_fields
from aa_gaussians.formats.common import CACHED_ROWS, check_count, gaussians_from
from aa_gaussians.formats.compressed_ply import unpack_compressed
from aa_gaussians.formats.ranges import Ranges
from aa_gaussians.gaussians import SH_C0, Gaussians
from aa_gaussians.method import SMOOTHING_VARIANCE, Method

_MAX_HEADER = 1 << 18
_ELEMENT_LINE = re.compile(r"^([ \t]*element\s+\S+\s+)(\S+)", re.MULTILINE)

_MEANS = ["x", "y", "z"]
_COLOURS = [f"f_dc_{i}" for i in range(3)]
_RGB = ["red", "green", "blue"]
_SCALES = [f"scale_{i}" for i in range(3)]
_QUATS = [f"rot_{i}" for i in range(4)]
_VARIANCE_FIELD = "filter-variance"
"""filter_3D is the root of this over the sampling rate. Without the line, it is mip's variance."""
_NO_FILTER = 1e-15
"""Stands in for a filter_3D of zero, whose sampling rate would be infinite."""
_NO_SPLAT = "it is a point cloud or mesh, not a Gaussian splat"
_OTHER_MODEL = "it holds a model that only its own program draws, as Scaffold-GS's anchors are"

RGB_RANGES = Ranges(colour=(-128 / 255 / SH_C0, 128 / 255 / SH_C0))


def read_ply(path: Path) -> Gaussians:
    """Properties may come in any order and type; those that mean nothing here are ignored."""
    with path.open("rb") as stream:
        header, counts = _read_header(stream)
        check_count(counts["vertex"])
        comments = [*header.comments, *(line for element in header for line in element.comments)]
        names = {prop.name for prop in header["vertex"].properties}
        if "packed_position" in names:
            scene = unpack_compressed(_read_tables(stream, header, counts, None))
            return described(scene, comments)
        opacity = "opacity_linear" if "opacity_linear" in names else "opacity"
        colours = _RGB if "red" in names and "f_dc_0" not in names else _COLOURS
        wanted = [*_MEANS, *colours, opacity, "scale_0", *_QUATS]
        if missing := [name for name in wanted if name not in names]:
            kind = _OTHER_MODEL if {"scale_0", "rot_0"} <= names else _NO_SPLAT
            raise ValueError(f"{kind}: its vertices have no {', '.join(missing)}")
        table = _read_tables(stream, header, counts, "vertex")["vertex"]
        scales = _SCALES
        if "scale_1" not in names:  # spheres, as SLAM systems train
            scales = ["scale_0"] * 3
        elif "scale_2" not in names:  # 2DGS, whose thickness `described` fills in
            scales, comments = _SCALES[:2], [*comments, FLAT_MARKER]
        scene = described(_activate(table, colours, opacity, scales), comments)
        return _with_rates(scene, table, our_fields(comments))


def read_vertices(path: Path) -> np.ndarray:
    """The vertex table of any PLY. A mesh's faces, which come after it, are not read."""
    with path.open("rb") as stream:
        header, counts = _read_header(stream)
        return _read_tables(stream, header, counts, "vertex")["vertex"]


def write_ply(scene: Gaussians, stream: BinaryIO) -> None:
    """Inria's layout, then the columns of the 3D filter and the sampling rates."""
    rest = [f"f_rest_{i}" for i in range(3 * (scene.sh.shape[1] - 1))]
    last = _shape_columns(scene)
    dtype = [(name, "<f4") for name in [*_MEANS, "nx", "ny", "nz", *_COLOURS, *rest, *last]]
    # The header comes from a stand-in of the right length, so that no whole table is ever built.
    header = _ply_data(np.broadcast_to(np.zeros(1, dtype), len(scene)), scene).header
    stream.write(f"{header}\n".encode("ascii"))
    for start in range(0, len(scene), CACHED_ROWS):
        part = slice(start, start + CACHED_ROWS)
        means, sh = scene.means[part], scene.sh[part]
        columns = [means, torch.zeros_like(means), sh[:, 0], sh[:, 1:].mT.flatten(1)]
        columns += [column[part, None] for column in last.values()]
        stream.write(torch.cat(columns, dim=1).numpy().data)


def write_rgb_ply(scene: Gaussians, stream: BinaryIO) -> list[str]:
    """nerfstudio's other layout, with a byte each of red, green and blue in place of the SH.

    Returns a phrase for each kind of value that this had to bring into range.
    """
    scene, notes = RGB_RANGES.nearest(scene.to("cpu"))
    colours = (255 * (SH_C0 * scene.sh[:, 0] + 0.5)).round().clamp(0, 255).to(torch.uint8)
    columns = dict(zip(_MEANS + _RGB, [*scene.means.T, *colours.T], strict=True))
    columns |= _shape_columns(scene)
    dtype = [(name, "u1" if name in _RGB else "f4") for name in columns]
    rows = np.rec.fromarrays([column.numpy() for column in columns.values()], dtype)
    _ply_data(rows, scene).write(stream)
    return notes


def _shape_columns(scene: Gaussians) -> dict[str, torch.Tensor]:
    limits = torch.finfo(torch.float32)
    columns = {"opacity": scene.opacities.clamp(limits.tiny, 1 - limits.eps).logit()}
    columns |= zip(_SCALES, scene.scales.clamp_min(limits.tiny).log().T, strict=True)
    columns |= zip(_QUATS, scene.quats.T, strict=True)
    # filter_3D is the filter that the method applies, as its authors' code expects.
    method, rates = scene.method or Method(), scene.sampling_rates
    if rates is not None and method.filter != "none":
        columns["filter_3D"] = math.sqrt(method.filter_variance) / rates.clamp_min(_NO_FILTER)
    else:
        if not method.traits.portable:  # only that code draws it, and it needs the column
            columns["filter_3D"] = torch.zeros(len(scene))
        if rates is not None:
            columns["sampling_rate"] = rates
    if scene.lowest_rates is not None:
        columns["lowest_rate"] = scene.lowest_rates
    return columns


def _ply_data(rows: np.ndarray, scene: Gaussians) -> PlyData:
    lines = comments_of(scene)
    if scene.sampling_rates is not None and not scene.method_guessed:
        lines.append(f"{OURS}{_VARIANCE_FIELD} {(scene.method or Method()).filter_variance}")
    return PlyData([PlyElement.describe(rows, "vertex")], byte_order="<", comments=lines)


def _read_header(stream: BinaryIO) -> tuple[PlyData, dict[str, int]]:
    """The header with no rows, and the row counts it claims. Leaves the stream at the body."""
    start = stream.read(_MAX_HEADER)
    end = re.search(rb"\nend_header\r?\n", start)
    if end is None:
        raise ValueError("it is truncated or damaged: the header has no end_header line")
    stream.seek(end.end())
    lines = start[: end.end()].decode("ascii", "ignore").replace("\r\n", "\n")
    try:  # plyfile allocates whatever a header claims, so it is shown counts of zero
        header = PlyData.read(io.BytesIO(_ELEMENT_LINE.sub(r"\g<1>0", lines).encode()), mmap=False)
    except PlyParseError as error:
        raise ValueError(f"its header is damaged ({error})") from error
    if "vertex" not in header:
        raise ValueError("it has no vertex element")
    claimed = [int(count) for _, count in _ELEMENT_LINE.findall(lines)]
    if any(count < 0 for count in claimed):
        raise ValueError("its header gives a negative element count")
    return header, {element.name: n for element, n in zip(header, claimed, strict=True)}


def _read_tables(
    stream: BinaryIO, header: PlyData, counts: dict[str, int], last: str | None
) -> dict[str, np.ndarray]:
    """Each element's rows, up to and including the element named `last`."""
    tables = {}
    position, size = stream.tell(), stream.seek(0, io.SEEK_END)
    stream.seek(position)
    for element in header:
        dtype, count = np.dtype(element.dtype(header.byte_order)), counts[element.name]
        truncated = f"it is truncated: the header claims {count:,} {element.name} rows, but"
        if count == 0 or dtype.itemsize == 0:
            table = np.empty(0, dtype)
        elif dtype.hasobject:
            raise ValueError(f"its {element.name} element has list properties, as a mesh has")
        elif header.text:
            if count * len(dtype) > size:
                raise ValueError(f"{truncated} the file has only {size:,} bytes")
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about an empty body, reported below
                    table = np.loadtxt(stream, dtype, max_rows=count, ndmin=1)
            except ValueError as error:
                raise ValueError(f"it is truncated or damaged: {error}") from error
            if len(table) < count:
                raise ValueError(f"{truncated} the file holds {len(table):,}")
        else:
            if (room := (size - position) // dtype.itemsize) < count:
                raise ValueError(f"{truncated} the file holds {room:,}")
            table = np.asarray(np.memmap(stream, dtype, "r", position, count))
            position += table.nbytes
        tables[element.name] = table
        if element.name == last:
            break
    return tables


def _gather(table: np.ndarray, names: Sequence[str]) -> np.ndarray:
    gathered = np.empty((len(table), len(names)), np.float32)
    columns = [table[name] for name in names]
    for start in range(0, len(table), CACHED_ROWS):
        part = slice(start, start + CACHED_ROWS)
        for index, column in enumerate(columns):
            gathered[part, index] = column[part]
    return gathered


def _activate(table: np.ndarray, colours: list[str], opacity: str, scales: list[str]) -> Gaussians:
    names = table.dtype.names or ()
    found = {name for name in names if name.startswith("f_rest_")}
    rest = len(found) // 3
    if len(found) not in (0, 9, 24, 45) or found != {f"f_rest_{i}" for i in range(len(found))}:
        raise ValueError(
            f"it has {len(found)} f_rest properties; SH degrees 0 to 3 have 0, 9, 24 or 45, "
            "numbered from 0"
        )
    higher = [f"f_rest_{c * rest + k}" for k in range(rest) for c in range(3)]
    sh = _gather(table, colours + higher).reshape(-1, rest + 1, 3)
    if colours == _RGB:
        sh[:, 0] = (sh[:, 0] / (1 if table["red"].dtype.kind == "f" else 255) - 0.5) / SH_C0
    opacities = _gather(table, [opacity])[:, 0]
    return gaussians_from(
        means=_gather(table, _MEANS),
        quats=_gather(table, _QUATS),
        scales=np.exp(_gather(table, scales)),
        opacities=expit(opacities) if opacity == "opacity" else opacities,
        sh=sh,
    )


def _with_rates(scene: Gaussians, table: np.ndarray, ours: dict[str, str]) -> Gaussians:
    columns = {
        name: torch.from_numpy(_gather(table, [name])[:, 0])
        for name in ("filter_3D", "sampling_rate", "lowest_rate")
        if name in (table.dtype.names or ())
    }
    rates, lowest = columns.get("sampling_rate"), columns.get("lowest_rate")
    if "filter_3D" in columns and columns["filter_3D"].any():
        widths = columns["filter_3D"].abs().clamp_min(_NO_FILTER)
        widths[widths.isinf()] = math.nan  # would pass as a rate of zero
        rates = math.sqrt(float(ours.get(_VARIANCE_FIELD, SMOOTHING_VARIANCE))) / widths
        guessed = lowest is None and not ours.keys() & {"method", _VARIANCE_FIELD}
        scene = replace(scene, method=scene.method or Method(), method_guessed=guessed)
    return replace(scene, sampling_rates=rates, lowest_rates=lowest)
