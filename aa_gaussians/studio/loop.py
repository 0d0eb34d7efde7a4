"""Builds the training loop from a pipeline's flags."""

from __future__ import annotations

from aa_gaussians.studio.pipeline import GaussianPipeline
from aa_gaussians.training.corrections.poses import PoseRefinement
from aa_gaussians.training.distributed import Ranks
from aa_gaussians.training.loop import TrainingLoop


def loop_for(pipeline: GaussianPipeline, steps: int, seed: int, ranks: Ranks) -> TrainingLoop:
    """The loop that trains the pipeline's model, which shows its scene from now on."""
    model, data = pipeline.model, pipeline.datamanager.config
    config, poses = model.config, None
    if (flags := config.camera_optimizer).mode != "off":
        poses = PoseRefinement(flags.mode, flags.trans_l2_penalty, flags.rot_l2_penalty)
    loop = TrainingLoop(
        pipeline.datamanager.capture,
        model.method,
        steps,
        recipe=config,
        options=config,
        levels=data.train_downscales,
        device=pipeline.device,
        seed=seed,
        protocol=pipeline.protocol,
        strategy=model.get_strategy(),
        loss=model.total_loss if model.has_own_loss() else None,
        poses=poses,
        ranks=ranks,
        cache={
            "budget": None if data.cache_gigabytes is None else int(data.cache_gigabytes * 1e9),
            "on_device": data.cache_images == "gpu",
            "workers": data.max_thread_workers,
        },
        resume=pipeline.start.state if pipeline.start else None,
    )
    model.gains = loop.exposures.state_dict() if loop.exposures else None
    model.show(loop.fitter, loop.background)
    if loop.poses:
        model.show_poses(loop.poses.adam.table)
    return loop
