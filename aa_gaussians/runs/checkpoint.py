"""Checkpoints: atomic to write, checked for damage, and loaded without running code.

A file holds {"step": the last step done, "pipeline": state}, the layout that nerfstudio reads.
schema.py describes the state.
"""

from __future__ import annotations

import pickle
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.atomic import replacing
from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.protocol import OURS, Protocol
from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.runs.folder import checkpoint_path, checkpoints_in, find_checkpoint, folder_of
from aa_gaussians.runs.saved_config import saved_dataset
from aa_gaussians.runs.schema import FORMAT_VERSION, PROTOCOLS, upgraded
from aa_gaussians.training.state import unpack_cameras

_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError)


@dataclass(frozen=True)
class Run:
    """A trained scene. A dataset's point p lies at scale * (transform @ [p, 1]) in it."""

    scene: Gaussians
    cameras: list[Camera]  # the training views, at the finest level trained on
    transform: Tensor  # float64 [3, 4]
    scale: float
    background: tuple[float, float, float]
    step: int
    protocol: Protocol = OURS
    folder: Path | None = None

    @property
    def data(self) -> Path | None:
        """Where its dataset is, or was last. None without a config.yml to say so."""
        return saved_dataset(self.folder) if self.folder else None


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: Path
    step: int  # the last one done, counted from 0
    state: dict[str, Any]

    @staticmethod
    def of(stored: Any, path: Path) -> Checkpoint:
        state = upgraded(stored, str(path))
        return Checkpoint(path, state["fitter"]["steps_done"] - 1, state)

    @property
    def folder(self) -> Path:
        return folder_of(self.path)

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[self.state["protocol"]]

    def scene(self) -> Gaussians:
        fitter = self.state["fitter"]
        values, (highest, lowest) = fitter["parameters"]["values"], fitter["parameters"]["rates"]
        return Gaussians(
            values["means"],
            values["quats"],
            values["scales"].exp(),
            values["opacities"].sigmoid(),
            values["sh"],
            highest,
            lowest,
            Method(**fitter["method"]),
        )

    def run(self) -> Run:
        state = self.state
        return Run(
            self.scene(),
            unpack_cameras(state["cameras"]),
            state["transform"],
            state["scale"],
            state["background"],
            self.step,
            self.protocol,
            self.folder,
        )


def load_run(path: str | Path) -> Run:
    """The last checkpoint of a run, given its folder, its config.yml or the file. Needs no data."""
    return read(find_checkpoint(Path(path))).run()


def read(path: Path) -> Checkpoint:
    """Tensors are mapped from the file, on the CPU."""
    try:
        _require_intact(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path} holds more than tensors and plain values") from error
    except (OSError, *_BAD_ARCHIVE) as error:
        older = [each for each in checkpoints_in(path.parent) if each.name < path.name]
        remedy = f". Move it away to go back to {older[-1].name}." if older else ""
        raise CheckpointError(f"{path} cannot be read as a checkpoint: {error}{remedy}") from error
    return Checkpoint.of(content.get("pipeline") if isinstance(content, dict) else None, path)


def _require_intact(path: Path) -> None:
    """torch writes a checksum for each part of its zip archive, and never looks at it."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise ValueError("it is damaged (its content does not match its checksums)")
    except zipfile.BadZipFile as error:
        raise ValueError("it is damaged or cut short") from error


def write(
    folder: Path, step: int, state: dict[str, Any], keep_older: bool = False, rank: int = 0
) -> Path:
    """Add a checkpoint. Whenever this fails or is killed, `folder` holds only whole ones."""
    path = checkpoint_path(folder, step)
    state = upgraded({"format_version": FORMAT_VERSION, **state}, f"The state of step {step}")
    # nerfstudio takes any file within the folder for a checkpoint.
    partial = folder.with_name(f".{folder.name}{rank or ''}.partial")
    try:
        with replacing(path, partial) as file:
            torch.save({"step": step, "pipeline": state}, file)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(f"{path} could not be written: {cause}") from error
    if not keep_older:
        for older in checkpoints_in(folder):
            if older < path:
                older.unlink(missing_ok=True)
    return path
