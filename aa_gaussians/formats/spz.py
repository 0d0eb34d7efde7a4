"""Niantic's SPZ. Versions 2 to 4 are read; 3 is written, which most viewers open.

Coordinates pass through unturned, as in splat-transform and Spark, so a scene's PLY and SPZ line
up. The Python packages for SPZ drop the antialiasing flag or need a compiler, hence this codec.
"""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import torch
import zstandard
from torch import Tensor

from aa_gaussians.formats.common import (
    check_count,
    gaussians_from,
    is_antialiased,
    method_comments,
    method_from_comments,
    rest_count,
    with_largest,
)
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method

_MAGIC = b"NGSP"
_HEADER = struct.Struct("<4sIIBBBB")  # magic, version, count, degree, fraction bits, flags, streams
_ANTIALIASED = 0x1
_COLOUR_STEPS = 0.15 * 255
_QUAT_STEPS = 511 * math.sqrt(2)
_LARGEST_POSITION = (1 << 23) - 1
_GZIP_WITH_COMMENT = b"\x1f\x8b\x08\x10\0\0\0\0\0\xff"
"""SPZ has no field for text, so the method is recorded in the comment of its gzip wrapper."""
_CACHED_ROWS = 16384


def read_spz(data: bytes) -> Gaussians:
    """The scene in the bytes of an SPZ file."""
    gzipped = not data.startswith(_MAGIC)
    inflater = zlib.decompressobj(wbits=31)
    header = inflater.decompress(data, _HEADER.size) if gzipped else data[: _HEADER.size]
    if len(header) < _HEADER.size:
        raise ValueError("it is truncated within its header")
    magic, version, count, degree, fraction_bits, flags, streams = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise ValueError("it is a gzip file that holds no SPZ scene; unpack it first")
    if version not in ((2, 3) if gzipped else (4,)):
        raise ValueError(f"it is SPZ version {version}; 2 to 4 are supported")
    rest = rest_count(degree)
    widths = [9, 1, 3, 3, 3 if version == 2 else 4, 3 * rest]
    size = check_count(count) * sum(widths)
    if gzipped:
        body = inflater.decompress(inflater.unconsumed_tail, size + 1)
        whole = inflater.eof or len(body) > size  # extensions may follow the Gaussians
    else:
        body, whole = _unpack_streams(data, streams, size), True
    if len(body) < size or not whole:
        raise ValueError(f"it is truncated: it ends before the {count:,} Gaussians that it claims")

    sections = np.split(np.frombuffer(body, np.uint8, size), np.cumsum(widths[:-1]) * count)
    positions, alphas, colours, scales, rotations, higher = sections
    digits = positions.reshape(count, 3, 3)
    fixed = digits[..., 2].view(np.int8) * 65536.0 + digits[..., 1] * 256.0 + digits[..., 0]
    sh = np.empty((count, rest + 1, 3), np.float32)
    sh[:, 0] = (colours.reshape(count, 3) - np.float32(127.5)) / _COLOUR_STEPS
    np.multiply(higher.reshape(count, rest, 3), np.float32(1 / 128), out=sh[:, 1:])
    sh[:, 1:] -= 1
    method = Method("mip") if flags & _ANTIALIASED else None
    if data.startswith(_GZIP_WITH_COMMENT):
        comment = data[len(_GZIP_WITH_COMMENT) : data.index(0, len(_GZIP_WITH_COMMENT))]
        method = method_from_comments(comment.decode("latin-1").splitlines()) or method
    return gaussians_from(
        method,
        means=fixed * 0.5**fraction_bits,
        quats=_unpack_rotations(rotations, version)[:, [3, 0, 1, 2]],
        scales=np.exp(scales.reshape(count, 3) / np.float32(16) - 10),
        opacities=alphas / np.float32(255),
        sh=sh,
    )


def within_spz_range(scene: Gaussians) -> tuple[Gaussians, list[str]]:
    """The nearest scene that SPZ holds, and a phrase for each kind of value that had to move."""
    sh = scene.sh.clamp(-1, 127 / 128)
    sh[:, 0] = scene.sh[:, 0].clamp(-127.5 / _COLOUR_STEPS, 127.5 / _COLOUR_STEPS)
    scales = scene.scales.clamp(math.exp(-10), math.exp(255 / 16 - 10))
    moved = {"colour terms": sh != scene.sh, "sizes": scales != scene.scales}
    notes = [f"{int(it.sum()):,} {name} out of range" for name, it in moved.items() if it.any()]
    return replace(scene, sh=sh, scales=scales), notes


def write_spz(scene: Gaussians, stream: BinaryIO, comments: Sequence[str] = ()) -> None:
    """Positions get as many fractional bits as the scene's size allows, and SH all eight bits."""
    if scene.sampling_rates is not None:
        raise ValueError("SPZ has no room for sampling rates; bake the 3D filter in first")
    reach = float(scene.means.abs().max()) if len(scene) else 0.0
    if reach > _LARGEST_POSITION:
        raise ValueError(f"SPZ cannot hold a coordinate of {reach:.3g}")
    bits = math.floor(math.log2(_LARGEST_POSITION / max(reach, 0.5)))
    fixed = (scene.means.double() * 2.0**bits).round().int().contiguous()
    flags = _ANTIALIASED if is_antialiased(scene.method) else 0
    sections = [
        fixed.view(torch.uint8).reshape(-1, 4)[:, :3],
        _bytes(scene.opacities * 255),
        _bytes(scene.sh[:, 0] * _COLOUR_STEPS + 127.5),
        _bytes((scene.scales.abs().log() + 10) * 16),
        _pack_rotations(scene.quats[:, [1, 2, 3, 0]]),
        *(_bytes(part * 128 + 128) for part in scene.sh[:, 1:].split(_CACHED_ROWS)),
    ]
    header = _HEADER.pack(_MAGIC, 3, len(scene), scene.sh_degree, bits, flags, 0)
    body = b"".join([header, *(section.numpy().tobytes() for section in sections)])
    comment = "\n".join([*method_comments(scene.method), *comments]).encode("ascii")
    # Quantised attributes hardly repeat, so searching for matches costs time and saves nothing.
    deflater = zlib.compressobj(wbits=-15, strategy=zlib.Z_RLE)
    stream.write(_GZIP_WITH_COMMENT + comment + b"\0")
    stream.write(deflater.compress(body) + deflater.flush())
    stream.write(struct.pack("<II", zlib.crc32(body), len(body) & 0xFFFFFFFF))


def _unpack_streams(data: bytes, streams: int, size: int) -> bytes:
    """Up to `size` bytes from version 4's table of zstd streams."""
    table = int.from_bytes(data[_HEADER.size : _HEADER.size + 4], "little")
    start = table + 16 * streams
    body = bytearray()
    if start <= len(data):
        for packed, _ in struct.iter_unpack("<QQ", data[table:start]):
            reader = zstandard.ZstdDecompressor().stream_reader(data[start : start + packed])
            while len(body) < size and (piece := reader.read(1 << 20)):
                body += piece
            start += packed
    return bytes(body)


def _bytes(values: Tensor) -> Tensor:
    return values.round().clamp(0, 255).to(torch.uint8)


def _pack_rotations(xyzw: Tensor) -> Tensor:
    """The largest part's place in the top two bits, then a sign and nine bits for each other."""
    unit = torch.nn.functional.normalize(xyzw, dim=1)
    largest = unit.abs().argmax(dim=1, keepdim=True)
    places = torch.arange(3)
    three = unit.gather(1, places + (places >= largest)) * unit.gather(1, largest).sign()
    fields = (three.abs() * _QUAT_STEPS).round().clamp_max(511).int() | (three < 0).int() << 9
    words = largest[:, 0].int() << 30 | fields[:, 0] << 20 | fields[:, 1] << 10 | fields[:, 2]
    return words.view(torch.uint8)


def _unpack_rotations(packed: np.ndarray, version: int) -> np.ndarray:
    """Quaternions as xyzw."""
    if version == 2:
        xyz = packed.reshape(-1, 3) / np.float32(127.5) - 1
        return with_largest(xyz, np.full(len(xyz), 3))
    words = packed.view("<u4")
    fields = words[:, None] >> np.array([20, 10, 0], np.uint32)
    magnitudes = (fields & 511).astype(np.float32) / _QUAT_STEPS
    return with_largest(np.where(fields & 512, -magnitudes, magnitudes), words >> 30)
