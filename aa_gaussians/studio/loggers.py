"""What a run sends to TensorBoard, Weights & Biases or Comet, through nerfstudio's writer."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from nerfstudio.utils import profiler, writer
from nerfstudio.utils.writer import EventName
from torch import Tensor

from aa_gaussians.studio.report import hushed

if TYPE_CHECKING:
    from aa_gaussians.studio.config import GaussianTrainerConfig


def open_loggers(config: GaussianTrainerConfig) -> None:
    folder = config.get_base_dir() / config.logging.relative_log_dir
    with hushed():
        writer.setup_event_writer(
            config.is_wandb_enabled(),
            config.is_tensorboard_enabled(),
            config.is_comet_enabled(),
            log_dir=folder,
            experiment_name=config.experiment_name,
            project_name=config.project_name,
        )
        writer.setup_local_writer(config.logging, max_iter=config.max_num_iterations)
    writer.put_config(name="config", config_dict=asdict(config), step=0)
    profiler.setup_profiler(config.logging, folder)


def close_loggers() -> None:
    """So that no event is lost, and the next run in this process does not write to this one's."""
    for each in writer.EVENT_WRITERS:
        if isinstance(each, writer.TensorboardWriter):
            each.tb_writer.close()
    writer.EVENT_WRITERS.clear()


def log_steps(
    step: int, loss: float, seconds: float, left: float, pixels: int, metrics: dict[str, Any]
) -> None:
    writer.put_time(EventName.ITER_TRAIN_TIME, seconds, step)
    writer.put_scalar(EventName.ETA.value, left, step)
    writer.put_time(EventName.TRAIN_RAYS_PER_SEC, pixels / seconds, step)
    writer.put_scalar("Train Loss", loss, step)
    writer.put_dict("Train Metrics Dict", {k: float(v) for k, v in metrics.items()}, step)
    if torch.cuda.is_initialized():
        writer.put_scalar("GPU Memory (MB)", torch.cuda.max_memory_allocated() / 2**20, step)
    writer.write_out_storage()


def log_view(step: int, scores: dict[str, float], images: dict[str, Tensor]) -> None:
    writer.put_dict("Eval Images Metrics", scores, step)
    for name, image in images.items():
        writer.put_image(f"Eval Images/{name}", image, step)
    writer.write_out_storage()


def log_all_views(step: int, scores: dict[str, float]) -> None:
    writer.put_dict("Eval Images Metrics Dict (all images)", scores, step)
    writer.write_out_storage()
