"""Trains on 3,000 photos of 1920x1080 (19 GB decoded), and reports start-up time and peak memory.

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
import psutil
import torch
import tyro
from PIL import Image

from aa_gaussians.demo.scene import orbit, surface_points, trace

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


def train(data: Path, output: Path, steps: int) -> None:
    flags = ["--data", data, "--output-dir", output, "--max-num-iterations", str(steps)]
    command = [Path(sys.executable).with_name("ns-train"), "mip-splatting", *flags]
    start, first_report = time.perf_counter(), None
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if first_report is None and line.startswith("Step "):
                first_report = time.perf_counter() - start, sum(process.cpu_times()[:2])
    if process.returncode or first_report is None:
        sys.exit("Training failed")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print("First line of progress: {:.1f} s ({:.1f} CPU s)".format(*first_report))
    print(f"In all: {time.perf_counter() - start:.0f} s ({sum(usage[:2]):.0f} CPU s)")
    print(f"Peak memory: {peak / 1e9:.2f} GB")


def main(
    photos: int = 3000, steps: int = 3200, distinct: int = 60, keep: Path | None = None
) -> None:
    """`keep` is a folder to write the capture into, or to take it from if it is there."""
    with tempfile.TemporaryDirectory() as name:
        data = keep or Path(name, "capture")
        if not (data / "transforms.json").exists():
            data.mkdir(parents=True, exist_ok=True)
            write_capture(data, photos, distinct)
        train(data, Path(name, "outputs"), steps)


if __name__ == "__main__":
    tyro.cli(main)
