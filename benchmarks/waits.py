"""Times the other work that grows with the number of Gaussians."""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch
from timing import median_seconds, table

from aa_gaussians import Fitter, Gaussians, Recipe, formats
from aa_gaussians.demo.scene import orbit
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.strategies import Adaptive, Moment, mcmc


def measure(splat: Gaussians, device: torch.device, small: bool = False) -> str:
    count = 2000 if small else 1_000_000
    rows = torch.arange(count) % len(splat)
    parameters = Parameters.of(splat[rows].to(device)).with_sh_degree(3)
    parameters.statistics[::20] = 1
    scene = parameters.scene(splat.method)
    cameras = camera_table(orbit(3000, 800)).to(device)
    generator = torch.Generator()
    plan = Fitter(splat[:100], orbit(8, 800), "mip", Recipe(max_gaussians=2 * count), 30_000).plan
    moment = Moment(plan, plan.rounds[-1], generator)
    with tempfile.TemporaryDirectory() as folder:
        ply = Path(folder, "scene.ply")
        work = {
            "Sampling rates, 3,000 cameras": lambda: sampling_rates(scene.means, cameras),
            "Densify, adaptive": lambda: Adaptive().densify(parameters, moment),
            "Densify, MCMC": lambda: mcmc.relocate(parameters, count * 21 // 20, generator),
            "Morton order": parameters.in_morton_order,
            "Write the training state": lambda: torch.save(vars(parameters), Path(folder, "state")),
            "Save a PLY": lambda: formats.save(scene.to("cpu"), ply),
            "Load it": lambda: Gaussians.load(ply),
        }
        times = [[name, f"{median_seconds(function, 0):.2f}"] for name, function in work.items()]
    return table([f"{count:,} Gaussians, SH degree 3", "Seconds"], times)
