"""glTF with KHR_gaussian_splatting, as a binary .glb or as a .gltf of JSON.

glTF has +y up, where viewers of the other formats take -y as up. So a scene is turned half a turn
about z when it is written and back when it is read, as splat-transform does.
"""

from __future__ import annotations

import base64
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from aa_gaussians.formats.comments import comments_of, described
from aa_gaussians.formats.common import (
    Neighbours,
    RangeError,
    check_count,
    following_json,
    gaussians_from,
    joined,
    json_bytes,
    parse_json,
    read_neighbour,
    to_bytes,
    unit_quats,
)
from aa_gaussians.formats.similarity import Similarity
from aa_gaussians.gaussians import SH_C0, Gaussians

_EXTENSION = "KHR_gaussian_splatting"
_HOW_DRAWN = {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}
_UNDERSTOOD = {_EXTENSION, "KHR_materials_unlit", "KHR_mesh_quantization"}
_ROTATION, _SCALE, _OPACITY = (f"{_EXTENSION}:{name}" for name in ("ROTATION", "SCALE", "OPACITY"))
_SH = [f"{_EXTENSION}:SH_DEGREE_{d}_COEF_{n}" for d in range(4) for n in range(2 * d + 1)]
_POINTS, _VERTEX_DATA = 0, 34962
_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4"}

_MAGIC, _JSON, _BINARY = b"glTF", b"JSON", b"BIN\0"
_HEADER, _CHUNK = struct.Struct("<4sII"), struct.Struct("<I4s")
_HALF_TURN = np.diag([-1.0, -1.0, 1.0, 1.0])


def write_glb(scene: Gaussians, stream: BinaryIO) -> None:
    document, arrays = _document(scene)
    text = json_bytes(document)
    text += b" " * (-len(text) % 4)
    size = document["buffers"][0]["byteLength"]
    total = _HEADER.size + 2 * _CHUNK.size + len(text) + size
    if total >= 1 << 32:
        raise RangeError("a .glb cannot exceed 4 GB. Lower the SH degree or the count")
    stream.write(_HEADER.pack(_MAGIC, 2, total) + _CHUNK.pack(len(text), _JSON) + text)
    stream.write(_CHUNK.pack(size, _BINARY))
    stream.writelines(array.tobytes() for array in arrays)


def write_gltf(scene: Gaussians, stream: BinaryIO) -> None:
    """One file, with its buffer in base 64."""
    document, arrays = _document(scene)
    data = base64.b64encode(b"".join(array.tobytes() for array in arrays)).decode("ascii")
    document["buffers"][0]["uri"] = f"data:application/octet-stream;base64,{data}"
    stream.write(json_bytes(document))


def _document(scene: Gaussians) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The JSON, and the arrays that make up its one buffer."""
    if not len(scene):
        raise ValueError("glTF cannot hold a scene with no Gaussians")
    turned = _moved(scene, _HALF_TURN)
    means, sh, opacities = turned.means.numpy(), turned.sh.numpy(), turned.opacities.numpy()
    # For viewers that do not know the extension, and draw points: their colours are linear.
    srgb = (SH_C0 * sh[:, 0] + 0.5).clip(0, 1)
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    attributes = {
        "POSITION": means,
        "COLOR_0": to_bytes(255 * np.c_[linear, opacities]),
        _ROTATION: unit_quats(turned.quats.numpy())[:, [1, 2, 3, 0]],
        _SCALE: turned.scales.numpy(),
        _OPACITY: opacities[:, None],
        **dict(zip(_SH, sh.transpose(1, 0, 2), strict=False)),
    }
    components = {np.dtype(dtype): number for number, dtype in _COMPONENTS.items()}
    views: list[dict[str, Any]] = []
    accessors: list[dict[str, Any]] = []
    size = 0
    for array in attributes.values():
        kind = {"componentType": components[array.dtype], "type": _TYPES[array.shape[1]]}
        kind |= {"normalized": True} if array.dtype == np.uint8 else {}
        accessors.append({"bufferView": len(views), "count": len(array), **kind})
        place = {"byteOffset": size, "byteLength": array.nbytes}
        views.append({"buffer": 0, **place, "target": _VERTEX_DATA})
        size += array.nbytes
    accessors[0] |= {"min": means.min(axis=0).tolist(), "max": means.max(axis=0).tolist()}
    primitive = {
        "attributes": {name: index for index, name in enumerate(attributes)},
        "mode": _POINTS,
        "extensions": {_EXTENSION: _HOW_DRAWN},
    }
    extras = {"comments": comments_of(scene)}
    document = {
        "asset": {"version": "2.0", "generator": "aa-gaussians", "extras": extras},
        "extensionsUsed": [_EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": size}],
    }
    return document, list(attributes.values())


def read_gltf(data: bytes, read: Neighbours) -> Gaussians:
    """Every splat primitive of the default scene, placed by its nodes. Meshes are passed over."""
    text, binary = _split_glb(data) if data.startswith(_MAGIC) else (data, memoryview(b""))
    document = parse_json(text, "glTF")
    with following_json("glTF", "Gaussian splats"):
        if unknown := set(document.get("extensionsRequired", [])) - _UNDERSTOOD:
            raise ValueError(f"it needs {', '.join(sorted(unknown))}, which is not supported")
        placed = list(_splat_primitives(document))
        if not placed:
            raise ValueError(f"it is a glTF with no {_EXTENSION} primitive, such as a mesh")
        gltf = _Buffers(document, binary, read)
        counted = [it.get("indices", it["attributes"]["POSITION"]) for it, _ in placed]
        total = sum(check_count(document["accessors"][index]["count"]) for index in counted)
        check_count(total, sum(map(len, gltf.buffers)))
        scene = joined([_moved(gltf.gaussians(it), _HALF_TURN @ matrix) for it, matrix in placed])
        extras = document["asset"].get("extras")
        if isinstance(extras, dict) and "comments" in extras:
            return described(scene, extras["comments"])
        return replace(scene, up=(0.0, -1.0, 0.0))


def _split_glb(data: bytes) -> tuple[bytes, memoryview]:
    _, version, total = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size, b"\xff"))
    if total > len(data):
        raise ValueError(f"it is truncated: it claims {total:,} bytes, and has {len(data):,}")
    if version != 2:
        raise ValueError(f"it is glTF version {version}; only 2 is supported")
    start = _HEADER.size + _CHUNK.size
    end = start + _CHUNK.unpack_from(data, _HEADER.size)[0]
    return data[start:end], memoryview(data)[end + _CHUNK.size : total]


def _splat_primitives(document: dict[str, Any]) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Each with its matrix to the world."""
    if "scenes" in document:
        roots = document["scenes"][document.get("scene", 0)].get("nodes", [])
        nodes = document.get("nodes", [])
    else:
        nodes = [{"mesh": index} for index in range(len(document.get("meshes", [])))]
        roots = range(len(nodes))
    waiting, seen = [(index, np.eye(4)) for index in reversed(roots)], set()
    while waiting:
        index, parent = waiting.pop()
        if index in seen:
            raise ValueError("its nodes do not form a tree")
        seen.add(index)
        node = nodes[index]
        matrix = parent @ _matrix(node)
        waiting += [(child, matrix) for child in reversed(node.get("children", []))]
        for primitive in document["meshes"][node["mesh"]]["primitives"] if "mesh" in node else []:
            if _EXTENSION in primitive.get("extensions", {}):
                yield primitive, matrix


def _matrix(node: dict[str, Any]) -> np.ndarray:
    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T
    matrix = np.eye(4)
    turn = Rotation.from_quat(node.get("rotation", [0, 0, 0, 1])).as_matrix()
    matrix[:3, :3] = turn * np.array(node.get("scale", 1), float)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _moved(scene: Gaussians, matrix: np.ndarray) -> Gaussians:
    scale = float(np.cbrt(abs(np.linalg.det(matrix[:3, :3]))))
    turn = matrix[:3, :3] / scale
    if not np.allclose(turn @ turn.T, np.eye(3), atol=1e-3):
        raise ValueError("a node stretches its Gaussians unevenly, which is not supported")
    return Similarity(torch.tensor(turn), torch.tensor(matrix[:3, 3]), scale)(scene)


class _Buffers:
    def __init__(self, document: dict[str, Any], binary: memoryview, read: Neighbours) -> None:
        self._document = document
        self.buffers: list[bytes | memoryview] = []
        for uri in (buffer.get("uri") for buffer in document["buffers"]):
            if uri is None:
                self.buffers.append(binary)
            elif uri.startswith("data:"):
                self.buffers.append(base64.b64decode(uri.partition(",")[2]))
            else:
                self.buffers.append(read_neighbour(read, unquote(uri)))

    def gaussians(self, primitive: dict[str, Any]) -> Gaussians:
        extension, attributes = primitive["extensions"][_EXTENSION], primitive["attributes"]
        if packing := extension.get("extensions"):
            raise ValueError(f"its splats use {', '.join(packing)}, which is not supported")
        if _SH[0] not in attributes:
            raise ValueError(f"it has no {_SH[0]}, so it follows an early draft of the extension")
        for key, known in _HOW_DRAWN.items():
            if extension.get(key, known) != known:
                raise ValueError(f"its {key} is {extension[key]}; only {known} is supported")
        terms = sum(":SH_DEGREE_" in name for name in attributes)
        if terms not in (1, 4, 9, 16):
            raise ValueError(f"it has {terms} SH terms; degrees 0 to 3 have 1, 4, 9 or 16")
        scene = gaussians_from(
            means=self._values(attributes["POSITION"], 3),
            quats=self._values(attributes[_ROTATION], 4)[:, [3, 0, 1, 2]],
            scales=np.abs(self._values(attributes[_SCALE], 3)),
            opacities=self._values(attributes[_OPACITY], 1)[:, 0],
            sh=np.stack([self._values(attributes[name], 3) for name in _SH[:terms]], axis=1),
        )
        scene.validate()
        if "indices" not in primitive:
            return scene
        return scene[torch.from_numpy(self._values(primitive["indices"], 1)[:, 0].astype(np.int64))]

    def _values(self, index: int, width: int) -> np.ndarray:
        accessor = self._document["accessors"][index]
        if accessor["type"] != _TYPES[width] or "sparse" in accessor:
            raise ValueError(f"its accessor {index} is sparse, or is not a {_TYPES[width]}")
        view = self._document["bufferViews"][accessor["bufferView"]]
        dtype, count = np.dtype(_COMPONENTS[accessor["componentType"]]), accessor["count"]
        buffer, row = self.buffers[view["buffer"]], width * dtype.itemsize
        start = view.get("byteOffset", 0) + accessor.get("byteOffset", 0)
        stride = max(view.get("byteStride", row), row)
        if start < 0 or start + (check_count(count) - 1) * stride + row > len(buffer):
            raise ValueError(f"it is truncated: its accessor {index} runs past its buffer")
        values = np.ndarray((count, width), dtype, buffer, start, (stride, dtype.itemsize))
        if accessor.get("normalized") and dtype.kind != "f":
            return np.maximum(values / np.float32(np.iinfo(dtype).max), -1)
        return values
