"""Starts a run: claims its folder, and runs the trainer in one process for each device."""

from __future__ import annotations

import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.multiprocessing

from aa_gaussians.native import backend
from aa_gaussians.runs import checkpoint
from aa_gaussians.runs.checkpoint import Checkpoint
from aa_gaussians.runs.folder import claimed
from aa_gaussians.studio.compat.one_process import restore_process_counts
from aa_gaussians.studio.compat.plain_errors import INPUT_FAULTS
from aa_gaussians.studio.report import say
from aa_gaussians.studio.resume import request_of, resume
from aa_gaussians.studio.trainer import GaussianTrainer
from aa_gaussians.training.distributed import Ranks, joined

if TYPE_CHECKING:
    from aa_gaussians.studio.config import GaussianTrainerConfig


class Launcher:
    """What ns-train takes for the trainer. Its process is this machine's first rank."""

    def __init__(self, config: GaussianTrainerConfig, world_size: int = 1, **_: int) -> None:
        restore_process_counts(config, world_size)
        self.config = config

    def setup(self) -> None:
        """Each rank sets itself up."""

    def train(self) -> None:
        with plain_errors(), ExitStack() as held:
            request = request_of(self.config)
            config = request.config
            if config.machine.machine_rank == 0:
                held.enter_context(claimed(config.get_base_dir(), config.get_checkpoint_dir()))
            start, changes = resume(request)
            if start and not (dataset := config.pipeline.datamanager.location()).exists():
                sys.exit(f"Error: {dataset} does not exist. Name the capture's place with --data.")
            _validate(config)
            config.set_dataset(config.pipeline.datamanager.location())
            for line in changes:
                say(line)

            url, others = config.machine.dist_url, config.machine.num_devices - 1
            if url == "auto":
                url = Path(held.enter_context(tempfile.TemporaryDirectory()), "ranks").as_uri()
            device = _device(config, 0)  # refuse too many GPUs before a process waits for one
            if others:
                arguments = config, url, start and start.path, device.type
                torch.multiprocessing.spawn(_run_other, arguments, others, join=False, daemon=True)
            signal_number = _run_rank(0, config, url, start, device)
        if signal_number:
            sys.exit(128 + signal_number)  # so that `ns-train && ns-export` does not go on


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with the message alone, for faults that a traceback would only bury."""
    try:
        yield
    except (*INPUT_FAULTS, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
    except (torch.OutOfMemoryError, MemoryError) as error:
        sys.exit(
            f"Error: out of memory. {error}\nGive a lower --pipeline.model.max-gaussians, or on a "
            "GPU --pipeline.datamanager.cache-images cpu."
        )
    except KeyboardInterrupt:  # ns-train would print a traceback, and exit as if it had succeeded
        sys.exit(128 + signal.SIGINT)


def _validate(config: GaussianTrainerConfig) -> None:
    try:
        config.validate()
    except ValueError as error:
        sys.exit(f"Error: {error}")


def _run_other(
    index: int, config: GaussianTrainerConfig, url: str, start: Path | None, device_type: Any
) -> None:
    config.machine.device_type = device_type  # all ranks use the first one's kind
    with plain_errors():
        device = _device(config, index + 1)
        _run_rank(index + 1, config, url, checkpoint.read(start) if start else None, device)


def _run_rank(
    local_rank: int,
    config: GaussianTrainerConfig,
    url: str,
    start: Checkpoint | None,
    device: torch.device,
) -> int | None:
    """Returns the number of the signal that stopped the run."""
    on_host, machines = config.machine.num_devices, config.machine.num_machines
    with ExitStack() as held:
        ranks = Ranks()
        if on_host * machines > 1:
            held.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, torch.get_num_threads() // on_host))
            rank = config.machine.machine_rank * on_host + local_rank
            ranks = held.enter_context(joined(url, rank, on_host * machines, on_host, device))
        trainer = GaussianTrainer(config, device, ranks, start)
        held.callback(trainer.shutdown)
        trainer.setup()
        trainer.train()
    return trainer.stopped_by if trainer.training_state != "completed" else None


def _device(config: GaussianTrainerConfig, local_rank: int) -> torch.device:
    """This rank's device, made the current one before anything opens a context on another."""
    wanted, needed = config.machine.device_type, config.machine.num_devices
    if wanted == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if local_rank < count:
        torch.cuda.set_device(local_rank)
    if backend.default_device().type == "cpu":
        if wanted == "cuda":
            sys.exit("Error: CUDA cannot be used here; `aa-gaussians check` says why")
        return torch.device("cpu")
    if needed > count:
        sys.exit(f"Error: --machine.num-devices is {needed}, but there are {count} GPUs")
    return torch.device("cuda", local_rank)
