"""Niantic's SPZ. Versions 2 to 4 are read, and 3 and 4 are written.

Coordinates pass through unturned, as in splat-transform and Spark, so a scene's PLY and SPZ line
up. The Python packages for SPZ drop the antialiasing flag or need a compiler, hence this codec.
"""

from __future__ import annotations

import math
import struct
import zlib
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import torch
import zstandard

from aa_gaussians.formats.comments import MIP_MARKER, comments_of, described, is_antialiased
from aa_gaussians.formats.common import (
    CACHED_ROWS,
    RangeError,
    check_count,
    gaussians_from,
    log_sizes,
    rest_count,
    to_bytes,
    unit_quats,
    with_largest,
    without_largest,
)
from aa_gaussians.formats.ranges import Ranges, check_steps
from aa_gaussians.formats.similarity import Similarity
from aa_gaussians.gaussians import Gaussians

_MAGIC = b"NGSP"
_HEADER = struct.Struct("<4sIIBBBB")  # magic, version, count, degree, fraction bits, flags, streams
_TABLE_PLACE = struct.Struct("<I12x")  # version 4 goes on with where its table of streams is
_STREAM = struct.Struct("<QQ")  # a row of that table: packed and unpacked bytes
_RECORD = struct.Struct("<II")  # an extension's type and length
_ANTIALIASED, _HAS_EXTENSIONS = 0x1, 0x2
_COORDINATE_SYSTEM = 0xADBE0003
_RDF = 6
"""The coordinate system of a PLY: x right, y down and z forward."""
_COMMENTS = 0xAA650001
"""SPZ has no field for text. Ours is this extension in version 4, and the gzip comment in 3."""
_GZIP_WITH_COMMENT = b"\x1f\x8b\x08\x10\0\0\0\0\0\xff"
_MOST_EXTENSION_BYTES = 1 << 20

_SYSTEMS = "LDB RDB LUB RUB LDF RDF LUF RUF LFD RFD LFU RFU LBD RBD LBU RBU"
"""Where x, y and z point, for the coordinate systems numbered from 1."""
_DIRECTIONS = dict(zip("RUBLDF", np.vstack([np.eye(3), -np.eye(3)]), strict=True))

_COLOUR_STEPS = 0.15 * 255
_QUAT_STEPS = 511 * math.sqrt(2)
_QUAT_SHIFTS = np.array([20, 10, 0], np.uint32)
_LARGEST_POSITION = (1 << 23) - 1

SPZ_RANGES = Ranges(
    colour=(-128 / _COLOUR_STEPS, 128 / _COLOUR_STEPS),
    higher=(-128.5 / 128, 127.5 / 128),
    size=(math.exp(-0.5 / 16 - 10), math.exp(255.5 / 16 - 10)),
)


def read_spz(data: bytes) -> Gaussians:
    """The scene in the bytes of an SPZ file, which may have been through gzip or gunzip."""
    gzipped = not data.startswith(_MAGIC)
    inflater = zlib.decompressobj(wbits=31)
    header = inflater.decompress(data, _HEADER.size) if gzipped else data[: _HEADER.size]
    if len(header) < _HEADER.size:
        raise ValueError("it is truncated within its header")
    magic, version, count, degree, fraction_bits, flags, streams = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise ValueError("it is a gzip file that holds no SPZ scene; unpack it first")
    if version not in (2, 3, 4):
        raise ValueError(f"it is SPZ version {version}; 2 to 4 are supported")
    widths = [9, 1, 3, 3, 3 if version == 2 else 4, 3 * rest_count(degree)]
    size = check_count(count, len(data)) * sum(widths)
    body = data[_HEADER.size :]
    if gzipped:
        body = inflater.decompress(inflater.unconsumed_tail, size + _MOST_EXTENSION_BYTES)
    body, extra = _unpack_streams(body, streams, size) if version == 4 else (body, body[size:])
    if len(body) < size or (gzipped and not inflater.eof):
        raise ValueError(f"it is truncated: it ends before the {count:,} Gaussians that it claims")

    sections = np.split(np.frombuffer(body, np.uint8, size), np.cumsum(widths[:-1]) * count)
    scene = _unpack(sections, version, fraction_bits, rest_count(degree))
    extensions = _extensions(extra) if flags & _HAS_EXTENSIONS else {}
    text = extensions.get(_COMMENTS)
    if data.startswith(_GZIP_WITH_COMMENT):
        text = data[len(_GZIP_WITH_COMMENT) : data.index(0, len(_GZIP_WITH_COMMENT))]
    if text is None:  # another program's file, for which the specification says what is up
        scene = _in_system(scene, int.from_bytes(extensions.get(_COORDINATE_SYSTEM, b""), "little"))
    markers = [MIP_MARKER] if flags & _ANTIALIASED else []
    return described(scene, markers + (text or b"").decode("latin-1").splitlines())


def write_spz(scene: Gaussians, stream: BinaryIO, version: int = 4) -> None:
    """Positions get as many fractional bits as the scene's size allows, and SH all eight bits."""
    if version not in (3, 4):
        raise ValueError(f"SPZ can be written as version 3 or 4, not {version!r}")
    sections, bits = _pack(scene)
    flags = _ANTIALIASED if is_antialiased(scene.method) else 0
    fields = (_MAGIC, version, len(scene), scene.sh_degree, bits)
    text = "\n".join(comments_of(scene)).encode("ascii")
    if version == 3:
        body = b"".join([_HEADER.pack(*fields, flags, 0), *sections])
        # Quantised attributes hardly repeat, so searching for matches costs time and saves nothing.
        deflater = zlib.compressobj(wbits=-15, strategy=zlib.Z_RLE)
        stream.write(_GZIP_WITH_COMMENT + text + b"\0")  # Python's gzip writes no comment
        stream.write(deflater.compress(body) + deflater.flush())
        stream.write(struct.pack("<II", zlib.crc32(body), len(body) & 0xFFFFFFFF))
        return
    sections = [section for section in sections if section]
    packed = [zstandard.compress(section, 1) for section in sections]
    record = _RECORD.pack(_COMMENTS, len(text)) + text
    if scene.up is None or scene.up[1] < math.sqrt(0.5):  # without this, SPZ takes +y for up
        record += _RECORD.pack(_COORDINATE_SYSTEM, 4) + _RDF.to_bytes(4, "little")
    stream.write(_HEADER.pack(*fields, flags | _HAS_EXTENSIONS, len(sections)))
    stream.write(_TABLE_PLACE.pack(_HEADER.size + _TABLE_PLACE.size + len(record)) + record)
    stream.writelines(_STREAM.pack(len(a), len(b)) for a, b in zip(packed, sections, strict=True))
    stream.writelines(packed)


def _pack(scene: Gaussians) -> tuple[list[bytes], int]:
    """The six sections, and the fractional bits of the positions."""
    means, scales, sh = scene.means.numpy(), scene.scales.numpy(), scene.sh.numpy()
    reach = float(np.abs(means).max(initial=0))
    if reach > _LARGEST_POSITION:
        raise RangeError(
            f"SPZ cannot hold a coordinate of {reach:.3g}. Crop the scene, or write a .ply"
        )
    bits = math.floor(math.log2(_LARGEST_POSITION / max(reach, 0.5)))
    check_steps(0.5**bits, scales, "SPZ")
    fixed = np.rint(means * 2.0**bits).astype("<i4", order="C")
    three, largest = without_largest(unit_quats(scene.quats.numpy())[:, [1, 2, 3, 0]])
    fields = np.rint(np.abs(three) * _QUAT_STEPS).astype(np.uint32) | (three < 0) * np.uint32(512)
    words = largest.astype(np.uint32) << 30 | (fields << _QUAT_SHIFTS).sum(axis=1, dtype=np.uint32)
    higher = (sh[start : start + CACHED_ROWS, 1:] for start in range(0, len(sh), CACHED_ROWS))
    return [
        fixed.reshape(-1, 1).view(np.uint8)[:, :3].tobytes(),
        to_bytes(scene.opacities.numpy() * 255).tobytes(),
        to_bytes(sh[:, 0] * _COLOUR_STEPS + 127.5).tobytes(),
        to_bytes((log_sizes(scales) + 10) * 16).tobytes(),
        words.astype("<u4").tobytes(),
        b"".join(to_bytes(part * 128 + 128).tobytes() for part in higher),
    ], bits


def _unpack(sections: list[np.ndarray], version: int, fraction_bits: int, rest: int) -> Gaussians:
    positions, alphas, colours, scales, rotations, higher = sections
    count = len(alphas)
    digits = positions.reshape(count, 3, 3)
    fixed = digits[..., 2].view(np.int8) * 65536.0 + digits[..., 1] * 256.0 + digits[..., 0]
    sh = np.empty((count, rest + 1, 3), np.float32)
    sh[:, 0] = (colours.reshape(count, 3) - np.float32(127.5)) / _COLOUR_STEPS
    np.multiply(higher.reshape(count, rest, 3), np.float32(1 / 128), out=sh[:, 1:])
    sh[:, 1:] -= 1
    return gaussians_from(
        means=fixed * 0.5**fraction_bits,
        quats=_unpack_rotations(rotations, version)[:, [3, 0, 1, 2]],
        scales=np.exp(scales.reshape(count, 3) / np.float32(16) - 10),
        opacities=alphas / np.float32(255),
        sh=sh,
    )


def _unpack_rotations(packed: np.ndarray, version: int) -> np.ndarray:
    """Quaternions as xyzw."""
    if version == 2:
        xyz = packed.reshape(-1, 3) / np.float32(127.5) - 1
        return with_largest(xyz, np.full(len(xyz), 3))
    words = packed.view("<u4")
    fields = words[:, None] >> _QUAT_SHIFTS
    magnitudes = (fields & 511).astype(np.float32) / _QUAT_STEPS
    return with_largest(np.where(fields & 512, -magnitudes, magnitudes), words >> 30)


def _unpack_streams(data: bytes, streams: int, size: int) -> tuple[bytes, bytes]:
    """From what follows version 4's header: up to `size` bytes of Gaussians, and the extensions."""
    table = int.from_bytes(data[:4], "little") - _HEADER.size
    start = table + _STREAM.size * streams
    pieces, total = [], 0
    if _TABLE_PLACE.size <= table and start <= len(data):
        for packed, _ in _STREAM.iter_unpack(data[table:start]):
            reader = zstandard.ZstdDecompressor().stream_reader(data[start : start + packed])
            while total < size and (piece := reader.read(1 << 20)):
                pieces.append(piece)
                total += len(piece)
            start += packed
    return b"".join(pieces), data[_TABLE_PLACE.size : table]


def _extensions(data: bytes) -> dict[int, bytes]:
    found, start = {}, 0
    while start + _RECORD.size <= min(len(data), _MOST_EXTENSION_BYTES):
        kind, length = _RECORD.unpack_from(data, start)
        start += _RECORD.size + length
        found[kind] = data[start - length : start]
    return found


def _in_system(scene: Gaussians, number: int) -> Gaussians:
    """The scene with its up. If its axes are left-handed, as Unity's are, x is reversed."""
    systems = ["RUB", *_SYSTEMS.split()]
    if number >= len(systems):
        raise ValueError(f"it names an unknown coordinate system, {number}")
    axes = np.array([_DIRECTIONS[letter] for letter in systems[number]])
    x, y, z = (axes @ _DIRECTIONS["U"]).tolist()
    scene = replace(scene, up=(x, y, z))
    if np.linalg.det(axes) > 0:
        return scene
    return Similarity(torch.tensor([-1, 1, 1]).diag().double(), torch.zeros(3).double())(scene)
