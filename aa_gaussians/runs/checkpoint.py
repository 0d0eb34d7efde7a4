"""Checkpoints: atomic to write, versioned, and loaded without running code.

A file holds {"step": the last step done, "pipeline": state}, the layout that nerfstudio reads.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.training.fitter import scene_from_state

FORMAT_VERSION = 1


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read, written or continued."""


@dataclass(frozen=True)
class Run:
    """A trained scene. A dataset's point p lies at scale * (transform @ [p, 1]) in it."""

    scene: Gaussians
    cameras: list[Camera]  # the training views, at the finest level trained on
    transform: Tensor  # float64 [3, 4]
    scale: float
    background: tuple[float, float, float]
    step: int


def load_run(path: str | Path) -> Run:
    """The last checkpoint of a run, given its folder, its config.yml or the file. Needs no data."""
    path = Path(path)
    if not path.exists():
        raise CheckpointError(f"{path} does not exist")
    if path.suffix != ".ckpt":
        folder = path if path.is_dir() else path.parent
        found = [*checkpoints_in(folder), *sorted(folder.glob("*/step-*.ckpt"))]
        if not found:
            raise CheckpointError(f"{folder} holds no checkpoint")
        path = found[-1]
    step, state = read(path)
    scene, cameras = scene_from_state(state["fitter"]), unpack_cameras(state["cameras"])
    return Run(scene, cameras, state["transform"], state["scale"], state["background"], step)


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-*.ckpt"))


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}.ckpt"


def read(path: Path) -> tuple[int, dict[str, Any]]:
    """A checkpoint's step and state. Tensors are mapped from the file, on the CPU."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path} holds more than tensors and plain values") from error
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{path} cannot be read as a checkpoint: {error}") from error
    state = content.get("pipeline", {}) if isinstance(content, dict) else {}
    check_version(state, str(path))
    return content["step"], state


def check_version(state: dict[str, Any], name: str) -> None:
    version = state.get("format_version")
    if version is None:
        raise CheckpointError(f"{name} was not written by aa-gaussians")
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"{name} has format version {version}; this aa-gaussians reads {FORMAT_VERSION}"
        )


def write(folder: Path, step: int, state: dict[str, Any], keep_older: bool = False) -> Path:
    """Add a checkpoint. Whenever this fails or is killed, `folder` holds only whole ones."""
    path = checkpoint_path(folder, step)
    # nerfstudio takes any file within the folder for a checkpoint.
    partial = folder.with_name(f".{folder.name}.partial")
    content = {"step": step, "pipeline": {"format_version": FORMAT_VERSION, **state}}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        folder.mkdir(exist_ok=True)
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(f"{path} could not be written: {cause}") from error
    finally:
        partial.unlink(missing_ok=True)
    if not keep_older:
        for older in checkpoints_in(folder):
            if older < path:
                older.unlink()
    return path


def pack_cameras(cameras: Sequence[Camera]) -> dict[str, Tensor]:
    return {
        "viewmats": torch.stack([camera.viewmat for camera in cameras]),
        "Ks": torch.stack([camera.K for camera in cameras]),
        "sizes": torch.tensor([(camera.width, camera.height) for camera in cameras]),
    }


def unpack_cameras(packed: dict[str, Tensor]) -> list[Camera]:
    rows = zip(packed["viewmats"], packed["Ks"], packed["sizes"].tolist(), strict=True)
    return [Camera(viewmat, K, width, height) for viewmat, K, (width, height) in rows]
