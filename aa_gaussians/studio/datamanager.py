"""The data side of the pipeline: which photos there are, and at which levels they are used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from nerfstudio.configs.dataparser_configs import AnnotatedDataParserUnion
from nerfstudio.data.datamanagers.base_datamanager import DataManager, VanillaDataManager
from nerfstudio.data.datamanagers.full_images_datamanager import FullImageDatamanagerConfig
from nerfstudio.data.dataparsers.base_dataparser import DataParserConfig, DataparserOutputs
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from nerfstudio.data.utils.dataloaders import FixedIndicesEvalDataloader
from tyro.conf import Suppress

from aa_gaussians.captures.capture import Capture
from aa_gaussians.captures.photos import Photo
from aa_gaussians.captures.stored import StoredCapture
from aa_gaussians.captures.views import View
from aa_gaussians.protocol import OURS, Protocol
from aa_gaussians.studio.capture import capture_of, check_location
from aa_gaussians.studio.dataset import PhotoDataset, outputs_of


@dataclass(frozen=True)
class _Reading:
    """What the pipeline tells its datamanager, and no user sets."""

    protocol: Protocol = OURS
    stored: StoredCapture | None = None


@dataclass
class PhotoDataManagerConfig(FullImageDatamanagerConfig):
    """The photos to train on and to score."""

    _target: type = field(default_factory=lambda: PhotoDataManager)
    dataparser: AnnotatedDataParserUnion = field(
        default_factory=lambda: NerfstudioDataParserConfig(load_3D_points=True)
    )
    train_downscales: tuple[int, ...] = (1,)
    """The levels to train on. Level 1 is the size that the parser chooses."""
    eval_downscales: tuple[int, ...] = (1, 2, 4, 8)
    """The levels to score."""
    hold_out_every: int | None = None
    """Take every Nth photo out of the training set and score on those, not on the test views."""
    find_masks: bool = True
    """Use masks that lie beside the photos, as in a masks folder, though nothing lists them."""
    cache_images: Literal["cpu", "gpu"] = "gpu"
    """Where to keep decoded images. "gpu" uses the host if they do not fit, or there is no GPU."""
    cache_gigabytes: float | None = None
    """The most to keep. By default, all if that is up to a quarter of free memory, else 0.25."""
    max_thread_workers: int | None = None
    """The threads that decode images. By default, one for each of torch's, up to 16."""

    # ns-render dataset insists on the base class. These settings of it do not apply.
    masks_on_gpu: Suppress[bool] = False
    images_on_gpu: Suppress[bool] = False
    camera_res_scale_factor: Suppress[float] = 1.0
    eval_num_images_to_sample_from: Suppress[int] = -1
    eval_num_times_to_repeat_images: Suppress[int] = -1
    eval_image_indices: Suppress[None] = None
    cache_images_type: Suppress[Any] = "uint8"
    train_cameras_sampling_strategy: Suppress[Any] = "random"
    train_cameras_sampling_seed: Suppress[int] = 0
    fps_reset_every: Suppress[int] = 0
    dataloader_num_workers: Suppress[int] = 0
    prefetch_factor: Suppress[None] = None
    cache_compressed_images: Suppress[bool] = False

    reading = _Reading()  # not a field, so neither a flag nor a part of config.yml

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "reading"}

    def location(self) -> Path:
        return self.data or self.dataparser.data

    def parser(self) -> DataParserConfig:
        return replace(self.dataparser, data=self.location())

    def check_location(self) -> None:
        """Raise a CaptureError at once if the data is missing, a video, or photos with no poses."""
        check_location(self.parser())

    def validate(self) -> None:
        for name in ("train_downscales", "eval_downscales"):
            if min(getattr(self, name), default=0) < 1:
                raise ValueError(f"{name} must be whole numbers from 1, not {getattr(self, name)}")
        if self.hold_out_every is not None and self.hold_out_every < 2:
            raise ValueError(f"hold_out_every must be 2 or more, not {self.hold_out_every}")


class PhotoDataManager(VanillaDataManager):
    """Reads the dataset only when asked about it, so a run exports and renders without one.

    It is a VanillaDataManager in name only, because ns-render spiral insists on that.
    """

    config: PhotoDataManagerConfig  # type: ignore[assignment]

    def __init__(
        self,
        config: PhotoDataManagerConfig,
        device: torch.device | str = "cpu",
        test_mode: Literal["test", "val", "inference"] = "val",
        world_size: int = 1,
        protocol: Protocol | None = None,
        **_: Any,
    ) -> None:
        # The bases would load every image. What lies above them is a torch module in nerfstudio's
        # release, and a plain object on its main branch.
        super(DataManager, self).__init__()
        config.validate()
        if protocol is not None:
            config.reading = replace(config.reading, protocol=protocol)
        self.config, self.device, self.world_size = config, device, world_size
        self.test_mode = test_mode
        self.test_split = "val" if test_mode == "val" else "test"

    def follow(self, stored: StoredCapture) -> None:
        """Give the photos in a stored run's frame and with its split, from now on.

        It is kept on the config, from which ns-render dataset makes datamanagers of its own.
        """
        self.config.reading = replace(self.config.reading, stored=stored)
        for name, attribute in vars(PhotoDataManager).items():
            if isinstance(attribute, cached_property):
                vars(self).pop(name, None)

    @cached_property
    def capture(self) -> Capture:
        config = self.config
        return capture_of(
            config.parser(),
            "val" if self.test_mode == "val" else "test",
            config.reading.protocol,
            config.reading.stored,
            hold_out_every=config.hold_out_every,
            find_masks=config.find_masks,
        )

    @property
    def train_views(self) -> list[View]:
        return self.capture.train_views

    @property
    def eval_views(self) -> list[View]:
        return self.capture.eval_views

    @cached_property
    def train_dataparser_outputs(self) -> DataparserOutputs:  # type: ignore[override]
        return outputs_of(self.capture.train, self.capture)

    @cached_property
    def train_dataset(self) -> PhotoDataset:  # type: ignore[override]
        return self.dataset_of(self.capture.train)

    @cached_property
    def eval_dataset(self) -> PhotoDataset:  # type: ignore[override]
        """A capture too small to spare photos offers its training ones as places to render from."""
        return self.dataset_of(self.capture.evaluation or self.capture.train)

    @cached_property
    def eval_dataloader(self) -> FixedIndicesEvalDataloader:
        return FixedIndicesEvalDataloader(self.eval_dataset, device=self.device)

    def dataset_of(
        self, photos: Sequence[Photo], read: Callable[[int], np.ndarray] | None = None
    ) -> PhotoDataset:
        return PhotoDataset(photos, self.capture, read)

    def alpha_colour(self) -> tuple[float, float, float] | None:
        """What the dataset says lies behind its transparent pixels."""
        return self.capture.background

    def get_datapath(self) -> Path:
        return self.config.location()
