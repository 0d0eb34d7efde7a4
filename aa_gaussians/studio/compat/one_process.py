"""Makes ns-train start a single process, whatever `--machine.num-devices` says.

Its own launcher insists on CUDA, and its processes are killed unsaved on Ctrl-C. So it is shown
one device on one machine, and the process that it then runs starts the others: see launch.py.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from aa_gaussians.studio.compat import HostChanged

if TYPE_CHECKING:
    from aa_gaussians.studio.config import GaussianTrainerConfig


def hide_process_counts(config: GaussianTrainerConfig) -> None:
    """Call this just before ns-train launches."""
    machine = config.machine
    config.processes = config.processes or (machine.num_devices, machine.num_machines)
    config.machine = replace(machine, num_devices=1, num_machines=1)


def restore_process_counts(config: GaussianTrainerConfig, world_size: int) -> None:
    """Call this once it has, with the number of processes that it started."""
    if world_size != 1:
        raise HostChanged("ns-train calls save_config before it counts the devices")
    if config.processes:
        devices, machines = config.processes
        config.machine = replace(config.machine, num_devices=devices, num_machines=machines)
        config.processes = None
