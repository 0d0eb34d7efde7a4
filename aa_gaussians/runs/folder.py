"""A run is its folder: what lies in it, who may write to it, and where its dataset is now."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from aa_gaussians.runs.errors import CheckpointError

CONFIG = "config.yml"
MODELS = "nerfstudio_models"
SCORES = "scores.json"
_CHECKPOINT = f"step-{'[0-9]' * 9}.ckpt"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(_CHECKPOINT))


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}.ckpt"


def find_checkpoint(path: Path, step: int | None = None) -> Path:
    """The last checkpoint, or that of `step`, given a run's folder, its config.yml or the file."""
    if not path.exists():
        raise CheckpointError(f"{path} does not exist")
    if path.suffix == ".ckpt":
        return path
    folder = path if path.is_dir() else path.parent
    found = checkpoints_in(folder) or checkpoints_in(folder / MODELS) or _all_checkpoints(folder)
    if not found:
        raise CheckpointError(f"{folder} holds no checkpoint")
    if len(places := sorted({str(each.parent) for each in found})) > 1:
        raise CheckpointError(f"{folder} holds several sets of checkpoints: {', '.join(places)}")
    if step is None:
        return found[-1]
    if (wanted := checkpoint_path(found[0].parent, step)) not in found:
        steps = ", ".join(str(step_of(each)) for each in found)
        raise CheckpointError(f"{folder} holds no checkpoint of step {step}, only of {steps}")
    return wanted


def folder_of(checkpoint: Path) -> Path:
    """The folder of the run that a checkpoint lies in."""
    return checkpoint.absolute().parent.parent


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def _all_checkpoints(run: Path) -> list[Path]:
    return sorted(run.glob(f"*/{_CHECKPOINT}"))


@contextmanager
def claimed(run: Path, checkpoints: Path) -> Iterator[None]:
    """Be the only writer of a run. A folder made here is removed if it gets no checkpoint.

    The system releases the lock when the process ends, however it ends.
    """
    made = [each for each in (run, *run.parents) if not each.exists()]
    with ExitStack() as held:
        try:
            run.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(run / ".lock", timeout=0))
        except Timeout:
            raise CheckpointError(
                f"Another process is training in {run}. Stop it, or choose another --timestamp."
            ) from None
        except OSError as error:
            raise CheckpointError(f"{run} cannot be written to: {error}") from error
        for left_by_a_kill in run.glob(".*.partial"):
            left_by_a_kill.unlink()
        try:
            yield
        finally:
            if made and not checkpoints_in(checkpoints):
                shutil.rmtree(run, ignore_errors=True)
                with suppress(OSError):  # another run has come to share them
                    for parent in made[1:]:
                        parent.rmdir()


def relocated(path: Path, launched_in: Path, run_was: Path, run_is: Path) -> Path:
    """Where a dataset is, now that the run which names it may have been moved or copied.

    A dataset that went with its run is preferred to the one left behind. `path` and `run_was` may
    be relative to `launched_in`.
    """
    original, run_was = (Path(os.path.abspath(launched_in / each)) for each in (path, run_was))
    shared = Path(os.path.commonpath([original, run_was]))
    to_run, to_data = run_was.relative_to(shared), original.relative_to(shared)
    root = Path(os.path.normpath(run_is.joinpath(*[".."] * len(to_run.parts))))
    beside = root / to_data
    # A dataset that holds its run is no evidence: whatever lies around the run exists.
    went_along = shared != original and run_is.parent == root / to_run.parent
    candidates = [beside, original] if went_along else [original, beside]
    if original.is_relative_to(launched_in):
        candidates.append(original.relative_to(launched_in).absolute())
    return next((each for each in candidates if each.exists()), original)
