"""Trains on 3,000 photos of 1920x1080 (19 GB decoded) and reports the peak host memory.

python benchmarks/large_capture.py [--steps 3200]
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import plyfile
import torch
import tyro
from PIL import Image

from aa_gaussians.demo.scene import orbit, surface_points, trace
from aa_gaussians.runs.checkpoint import load_run

SEED_POINTS = 5000


def write_capture(folder: Path, photos: int, distinct: int) -> None:
    """Every photo is a file of its own, decoded on its own; `distinct` of them are ray-traced."""
    frames = []
    for first, camera in enumerate(orbit(distinct, (1920, 1080))):
        rgba = trace(camera, samples=1)
        Image.fromarray((rgba[..., :3] * rgba[..., 3:] * 255).byte().numpy()).save(
            folder / f"{first}.jpg", quality=95
        )
        pose = (camera.viewmat.inverse() * torch.tensor([1, -1, -1, 1])).tolist()
        for index in range(first, photos, distinct):
            if index > first:
                (folder / f"{index}.jpg").hardlink_to(folder / f"{first}.jpg")
            focal = float(camera.K[0, 0])
            frames.append({"file_path": f"{index}.jpg", "transform_matrix": pose, "fl_x": focal})
    points = np.rec.fromarrays(surface_points(SEED_POINTS)[0].T.numpy(), names="x,y,z")
    plyfile.PlyData([plyfile.PlyElement.describe(points, "vertex")]).write(folder / "points.ply")
    names = [frame["file_path"] for frame in frames]
    listing = {"ply_file_path": "points.ply", "train_filenames": names, "val_filenames": names[:2]}
    (folder / "transforms.json").write_text(json.dumps(listing | {"frames": frames}))


def main(photos: int = 3000, steps: int = 3200, distinct: int = 60) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_capture(folder, photos, distinct)
        flags = ["--data", name, "--output-dir", name, "--max-num-iterations", str(steps)]
        start = time.perf_counter()
        ns_train = Path(sys.executable).with_name("ns-train")
        subprocess.run([ns_train, "mip-splatting", *flags], check=True)
        seconds = time.perf_counter() - start
        count = len(load_run(next(folder.glob("*/*/*/config.yml"))).scene)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    print(f"{seconds:.0f} s, peak memory {peak / 1e9:.2f} GB, {SEED_POINTS} -> {count} Gaussians")


if __name__ == "__main__":
    tyro.cli(main)
