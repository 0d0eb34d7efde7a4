"""Saves a run as it trains, and never puts a ruined scene in the place of a good one."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from aa_gaussians.runs import checkpoint
from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.training.distributed import Ranks
from aa_gaussians.training.fitter import Fitter


class Saver:
    """`state` gives all that a checkpoint holds, and `last` is the newest one that is whole."""

    def __init__(
        self,
        folder: Path,
        fitter: Fitter,
        state: Callable[[], dict[str, Any]],
        ranks: Ranks,
        warn: Callable[[str], None],
        keep_older: bool,
        last: Path | None,
    ) -> None:
        self._folder, self._fitter, self._state = folder, fitter, state
        self._ranks, self._warn, self._keep_older = ranks, warn, keep_older
        self.last, self._tried_at, self._ruined = last, time.monotonic(), False
        is_elsewhere = last is not None and last.parent.resolve() != folder.resolve()
        self._saved_steps = None if is_elsewhere else fitter.steps_done

    @property
    def seconds_unsaved(self) -> float:
        return time.monotonic() - self._tried_at

    def save(self) -> None:
        """Every rank calls this, and the first one writes."""
        self._tried_at = time.monotonic()
        self._contain_non_finite()
        self.require_identical_ranks("The state was not saved.")
        if self._ranks.rank == 0 and self._saved_steps != self._fitter.steps_done:
            self._write()

    def save_or_warn(self) -> None:
        try:
            self.save()
        except CheckpointError as error:  # the disk may have room again by the next one
            if self._ruined:
                raise
            kept = f" {self.last} is intact." if self.last else ""
            self._warn(f"{error}. Training goes on.{kept}")

    def rescue(self) -> bool:
        """Save after an error, and say whether there was a step to keep. This never raises.

        It waits for no other rank. Any on the first machine may write, since all hold the same
        scene, and the first may be waiting for the one that failed.
        """
        ranks = self._ranks
        if self._ruined or ranks.rank >= ranks.on_host or not self._fitter.steps_done:
            return False
        try:
            if self._saved_steps != self._fitter.steps_done:
                self._contain_non_finite()
                self._write()
        except Exception as error:  # the first error is the one to end with
            self._warn(f"The run could not be saved: {error}")
            return False
        return True

    def require_identical_ranks(self, advice: str, *numbers: int) -> None:
        if self._ranks.count > 1:
            position = torch.tensor([self._fitter.steps_done, *numbers], dtype=torch.int32)
            if not self._ranks.identical([position, *self._fitter.scene().tensors().values()]):
                self._ruined = True
                raise CheckpointError(f"The ranks hold different Gaussians. {advice}")

    def _write(self) -> None:
        step, rank = self._fitter.steps_done - 1, self._ranks.rank
        self.last = checkpoint.write(self._folder, step, self._state(), self._keep_older, rank)
        self._saved_steps = self._fitter.steps_done

    def _contain_non_finite(self) -> None:
        fitter, step = self._fitter, self._fitter.steps_done - 1
        if len(fitter) and fitter.finite():
            return
        dropped = fitter.drop_non_finite()
        if dropped >= len(fitter):
            self._ruined = True
            kept = f"; {self.last} holds the last good state" if self.last else ""
            raise FloatingPointError(f"Most Gaussians are gone or not finite at step {step}{kept}")
        self._warn(f"Removed {dropped} Gaussians with non-finite values at step {step}")
