"""`ns-train` called from Python, so that the demo's two runs import nerfstudio once."""

from __future__ import annotations

from pathlib import Path

from nerfstudio.data.dataparsers.blender_dataparser import BlenderDataParserConfig
from nerfstudio.scripts.train import main

from aa_gaussians.method import MethodName
from aa_gaussians.studio.config import RENDER_METHODS, GaussianTrainerConfig


def train_blender(data: Path, points: Path, runs: Path, method: MethodName, steps: int) -> Path:
    """Train from seed points, with no viewer, and return the run's folder."""
    names = {drawn: name for name, drawn in RENDER_METHODS.items()}
    config = GaussianTrainerConfig.for_method(names.get(method, "mip-splatting"))
    config.pipeline.datamanager.dataparser = BlenderDataParserConfig(
        data=data, ply_path=points.resolve()
    )
    config.pipeline.model.render_method = method
    if method == "classic":
        config.pipeline.model.subpixels = 1  # the baseline, as published
    config.output_dir, config.experiment_name = runs, method
    config.max_num_iterations = steps
    config.vis = "tensorboard"
    config.steps_per_eval_image = config.steps_per_eval_all_images = 0
    main(config)
    return config.get_base_dir()
