"""PlayCanvas's streamed SOG: levels of detail in SOG chunks, and a tree of boxes that indexes them.

A viewer picks one level for each leaf of the tree, so every level is cut by the same planes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from aa_gaussians.formats.comments import described
from aa_gaussians.formats.common import (
    Neighbours,
    check_count,
    following_json,
    joined,
    json_bytes,
    parse_json,
    read_neighbour,
    remoteness,
)
from aa_gaussians.formats.sog import META, comments_in, read_sog
from aa_gaussians.formats.sog_writer import GENERATOR, description, sog_files
from aa_gaussians.gaussians import Gaussians, morton_order, rotations

INDEX = "lod-meta.json"
_LEAF = 16_384
"""The most Gaussians in a leaf, over all levels."""
_CHUNK = 524_288
"""The most in one chunk, which a viewer downloads whole."""
_FAR = 8
"""Gaussians more remote than this, such as the sky's, get leaves of their own. A viewer goes by its
distance from a leaf's box, and they would stretch every box at the scene's edge around it."""


def read_streamed_sog(read: Neighbours, name: str = INDEX, level: int = 0) -> Gaussians:
    """One level of detail, with the environment that is drawn at every level."""
    index = parse_json(read_neighbour(read, name), name)
    with following_json(name, "a streamed SOG"):
        if (version := index.get("version", 1)) != 1:
            raise ValueError(f"it is streamed SOG version {version!r}; only 1 is supported")
        if not 0 <= level < index["lodLevels"]:
            raise ValueError(f"it has levels 0 to {index['lodLevels'] - 1}, and no level {level}")
        runs: defaultdict[str, list[slice]] = defaultdict(list)
        nodes = [index["tree"]]
        while nodes:
            node = nodes.pop()
            nodes += node.get("children", [])
            if (run := node.get("lods", {}).get(str(level))) and check_count(run["count"]):
                start = check_count(run.get("offset", 0))
                runs[index["filenames"][run["file"]]].append(slice(start, start + run["count"]))
        if not check_count(sum(run.stop - run.start for each in runs.values() for run in each)):
            raise ValueError(
                f"it is the index of a streamed SOG, and places no Gaussians at level {level}. "
                f"They are in its chunk folders, each of which opens by its {META}"
            )
        parts = [_read_runs(read, chunk, runs[chunk]) for chunk in sorted(runs)]
        if index.get("environment"):
            parts.append(read_sog(read, index["environment"]))
        return described(joined(parts), comments_in(index))


def _read_runs(read: Neighbours, chunk: str, runs: list[slice]) -> Gaussians:
    scene = read_sog(read, chunk)
    if (end := max(run.stop for run in runs)) > len(scene):
        raise ValueError(f"it lists {end:,} Gaussians in {chunk}, which has {len(scene):,}")
    wanted = torch.zeros(len(scene), dtype=torch.bool)
    for run in runs:
        wanted[run] = True
    return scene if wanted.all() else scene[wanted]


def streamed_sog_files(levels: Sequence[Gaussians]) -> dict[str, bytes]:
    """The chunks and then the index, by their paths. The finest level comes first."""
    if not levels or not all(map(len, levels)):
        raise ValueError("a streamed SOG needs a level, and Gaussians in each level")
    tree = _Tree(levels)
    files = {
        f"{folder}/{name}": data
        for folder, level, runs in tree.chunks
        for name, data in sog_files(levels[level], np.concatenate(runs)).items()
    }
    counts = [len(level) for level in levels]
    index = {
        "version": 1,
        "asset": GENERATOR,
        "count": sum(counts),
        "counts": counts,
        "lodLevels": len(levels),
        "filenames": [f"{folder}/{META}" for folder, _, _ in tree.chunks],
        "tree": tree.root,
        **description(levels[0]),
    }
    return files | {INDEX: json_bytes(index)}


class _Tree:
    """Halves the Gaussians of all levels until the parts are small, and deals them to chunks."""

    def __init__(self, levels: Sequence[Gaussians]) -> None:
        self.chunks: list[tuple[str, int, list[np.ndarray]]] = []  # folder, level, runs of rows
        self._levels = levels
        self._orders = [morton_order(level.means).numpy() for level in levels]
        self._starts = np.cumsum([0, *map(len, levels)])
        self._points = np.concatenate(
            [level.means.numpy()[order] for level, order in zip(levels, self._orders, strict=True)]
        )
        far = remoteness(self._points) > _FAR
        parts = [self._node(np.flatnonzero(part)) for part in (~far, far) if part.any()]
        self.root = parts[0] if len(parts) == 1 else _parent(parts)

    def _node(self, members: np.ndarray) -> dict[str, Any]:
        if len(members) <= _LEAF:
            return self._leaf(np.sort(members))
        low, high = np.quantile(
            self._points[members[:: len(members) // 1024 + 1]], (0.1, 0.9), axis=0
        )
        order = self._points[members, (high - low).argmax()].argpartition(len(members) // 2)
        return _parent([self._node(half) for half in np.split(members[order], [len(members) // 2])])

    def _leaf(self, members: np.ndarray) -> dict[str, Any]:
        lods, corners = {}, []
        for level, own in enumerate(np.split(members, members.searchsorted(self._starts[1:-1]))):
            if len(own):
                rows = self._orders[level][own - self._starts[level]]
                lods[str(level)] = self._place(level, rows)
                scene = self._levels[level]
                reach = (rotations(scene.quats[rows]) * scene.scales[rows, None]).norm(dim=2)
                corners += [(scene.means[rows] + sign * reach).numpy() for sign in (-1, 1)]
        return {"bound": _bound(np.concatenate(corners)), "lods": lods}

    def _place(self, level: int, rows: np.ndarray) -> dict[str, int]:
        """Add the rows to the level's last chunk, or to a new one if that is full."""
        own = [index for index, chunk in enumerate(self.chunks) if chunk[1] == level]
        offset = sum(map(len, self.chunks[own[-1]][2])) if own else 0
        if not own or offset + len(rows) > _CHUNK:
            self.chunks.append((f"{level}_{len(own)}", level, []))
            own, offset = [len(self.chunks) - 1], 0
        self.chunks[own[-1]][2].append(rows)
        return {"file": own[-1], "offset": offset, "count": len(rows)}


def _parent(children: list[dict[str, Any]]) -> dict[str, Any]:
    corners = [corner for child in children for corner in child["bound"].values()]
    return {"bound": _bound(np.array(corners)), "children": children}


def _bound(points: np.ndarray) -> dict[str, list[float]]:
    return {"min": points.min(axis=0).tolist(), "max": points.max(axis=0).tolist()}
