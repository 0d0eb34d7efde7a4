"""Starts the trainer, in one process for each device of this machine.

nerfstudio's own launcher insists on CUDA, and its processes are killed unsaved on Ctrl-C. So the
config shows it a single process, which is this machine's first rank and starts the others.
"""

from __future__ import annotations

import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.multiprocessing

from aa_gaussians.captures.photos import CaptureError
from aa_gaussians.native import backend
from aa_gaussians.runs.checkpoint import CheckpointError
from aa_gaussians.studio.trainer import GaussianTrainer
from aa_gaussians.training.distributed import Ranks, joined

if TYPE_CHECKING:
    from aa_gaussians.studio.config import GaussianTrainerConfig


class Launcher:
    """What ns-train takes for the trainer."""

    def __init__(self, config: GaussianTrainerConfig, **_: int) -> None:
        self.config = config

    def setup(self) -> None:
        """Each rank sets itself up."""

    def train(self) -> None:
        config = self.config
        on_host, machines = config.process_counts()
        with plain_errors(), tempfile.TemporaryDirectory() as folder:
            _device(config, on_host - 1)  # refuse too many GPUs before any process waits for one
            url = config.machine.dist_url
            if url == "auto":
                if machines > 1:
                    sys.exit("Error: several machines need --machine.dist-url tcp://HOST:PORT")
                url = Path(folder, "rendezvous").as_uri()
            if on_host > 1:
                torch.multiprocessing.spawn(
                    _run_other_rank, (config, url), on_host - 1, join=False, daemon=True
                )
            signal_number = _run_rank(0, config, url)
        if signal_number:
            sys.exit(128 + signal_number)  # so that `ns-train && ns-export` does not go on


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with the message alone, for faults that a traceback would only bury."""
    try:
        yield
    except (CaptureError, CheckpointError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:  # ns-train would print one, and exit as if it had succeeded
        sys.exit(128 + signal.SIGINT)


def _run_other_rank(index: int, config: GaussianTrainerConfig, url: str) -> None:
    with plain_errors():
        _run_rank(index + 1, config, url)


def _run_rank(local_rank: int, config: GaussianTrainerConfig, url: str) -> int | None:
    on_host, machines = config.process_counts()
    device = _device(config, local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if on_host * machines == 1:
        return _train(config, device, Ranks())
    torch.set_num_threads(max(1, torch.get_num_threads() // on_host))
    rank = config.machine.machine_rank * on_host + local_rank
    if rank > 0:
        config.vis = "tensorboard"  # no viewer; and nerfstudio's loggers run only on rank 0
    with joined(url, rank, on_host * machines, on_host, device) as ranks:
        return _train(config, device, ranks)


def _train(config: GaussianTrainerConfig, device: torch.device, ranks: Ranks) -> int | None:
    trainer = GaussianTrainer(config, device, ranks)
    try:
        trainer.setup()
        trainer.train()
    finally:
        trainer.shutdown()
    return trainer.stopped_by if trainer.training_state != "completed" else None


def _device(config: GaussianTrainerConfig, local_rank: int) -> torch.device:
    wanted = config.machine.device_type
    if wanted == "cpu" or backend.default_device().type == "cpu":
        if wanted == "cuda":
            sys.exit("Error: CUDA cannot be used here; `aa-gaussians check` says why")
        return torch.device("cpu")
    if local_rank >= (count := torch.cuda.device_count()):
        sys.exit(f"Error: --machine.num-devices is {local_rank + 1}, but there are {count} GPUs")
    return torch.device("cuda", local_rank)
