"""Counts the work in a training step of the CUDA kernels, by running them under the emulator.

python benchmarks/gpu_counts.py RUN_OR_FILE...
"""

from __future__ import annotations

import sys
from pathlib import Path

from speed import read_scene
from timing import table

from aa_gaussians.native import backend

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from core import native_builds
from emulator.counts import step_counts

WARP = 32
PAGE_BYTES = 16 * WARP * 4  # gpu/record.cuh


def main(paths: list[str]) -> None:
    emulator = native_builds.load(native_builds.build("emulator", ["_emulated"])[0])
    rows = []
    for path in paths:
        name, scene, (camera, *_) = read_scene(Path(path), small=False)
        with backend.using(emulator):
            _, step = step_counts(emulator, scene, camera, "aaa")
        shares = (step.projected_warps, step.updated_warps)
        rows.append(
            [
                f"{name}, {len(scene) // 1000}k, {camera.width}x{camera.height}",
                *(f"{warps * WARP / len(scene):.0%}" for warps in shares),
                f"{step.resorted_patches / step.sorted_patches:.1%}",
                f"{step.recorded_pages * PAGE_BYTES / 1e6:.0f}",
            ]
        )
    print(table(["Scene", "Projected", "Updated", "Patches sorted again", "Record (MB)"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
