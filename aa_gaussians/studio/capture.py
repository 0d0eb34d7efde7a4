"""A dataset, whatever its kind, as photos with poses in the frame that the model is trained in."""

from __future__ import annotations

import os
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from nerfstudio.cameras.cameras import CameraType
from nerfstudio.data.dataparsers.base_dataparser import DataParserConfig, DataparserOutputs
from nerfstudio.data.dataparsers.blender_dataparser import BlenderDataParserConfig
from nerfstudio.data.dataparsers.colmap_dataparser import ColmapDataParserConfig
from nerfstudio.data.dataparsers.instant_ngp_dataparser import InstantNGPDataParserConfig
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from torch import Tensor

from aa_gaussians.captures.optics import Lens
from aa_gaussians.captures.photos import CaptureError, Photo
from aa_gaussians.studio.cameras import viewmat_of
from aa_gaussians.studio.frames import lens_of
from aa_gaussians.studio.sources import BlenderSource, ColmapSource, Source, TransformsSource

_SOURCES: dict[type, type[Source]] = {
    NerfstudioDataParserConfig: TransformsSource,
    InstantNGPDataParserConfig: TransformsSource,
    BlenderDataParserConfig: BlenderSource,
    ColmapDataParserConfig: ColmapSource,
}
_COLMAP_FOLDERS = ("colmap/sparse/0", "sparse/0", "sparse", ".")
_USABLE_SPREAD = (0.1, 100.0)
"""The near plane and the viewer suit cameras that are about this far from their centre."""
_RESCALED_SPREAD = 4.0


class Capture:
    """`train` and `evaluation` photos; a dataset's point p lies at scale * (transform @ [p, 1])."""

    def __init__(self, config: DataParserConfig, eval_split: str, hold_out_every: int | None):
        config = recognised(config)
        self._source = _SOURCES.get(type(config), Source)(config)
        self.is_blender = isinstance(self._source, BlenderSource)
        outputs = self._source.parse("train")
        if outputs is None or not outputs.image_filenames:
            raise CaptureError(f"{config.data} has no images to train on")
        self.outputs = outputs
        self._rescale = _usable_scale(outputs)
        self.train = self._photos(outputs)
        if hold_out_every is None:
            self.evaluation = self._photos(self._source.parse(eval_split))
        else:
            self.evaluation = self.train[hold_out_every // 2 :: hold_out_every]
            self.train = [photo for photo in self.train if photo not in self.evaluation]
        if not self.train:
            raise CaptureError(f"{config.data} has no images to train on")
        self.missing = sorted(set(self._source.missing))
        self.downscale = self._source.downscale.factor

        self._model_from_listed = np.eye(4)
        self._model_from_listed[:3] = outputs.dataparser_transform[:3].double().numpy()
        self._model_from_listed[:3, 3] -= self._model_from_listed[:3, :3] @ self._source.origin
        self._model_from_listed[:3] *= outputs.dataparser_scale * self._rescale
        similarity = (self._model_from_listed @ self._source.listed_from_dataset)[:3]
        self.scale = float(np.cbrt(abs(np.linalg.det(similarity[:, :3]))))
        self.transform = torch.from_numpy(similarity / self.scale)

    def seed_points(self) -> tuple[Tensor | None, Tensor | None]:
        """Positions in the model's frame, and colours in [0, 1]."""
        metadata = self.outputs.metadata
        if (listed := self._source.points()) is not None:
            move = self._model_from_listed
            positions = torch.from_numpy(listed[0] @ move[:3, :3].T + move[:3, 3])
            colours = None if listed[1] is None else torch.from_numpy(listed[1])
        elif "points3D_xyz" in metadata:
            positions = metadata["points3D_xyz"] * self._rescale
            colours = metadata["points3D_rgb"] / 255
        else:
            return None, None
        usable = positions.isfinite().all(dim=1)
        if not usable.any():
            return None, None
        if colours is None or len(colours) != len(positions):
            return positions[usable].float(), None
        return positions[usable].float(), colours[usable].float()

    def _photos(self, outputs: DataparserOutputs | None) -> list[Photo]:
        if outputs is None or not outputs.image_filenames:
            return []
        poses = outputs.cameras.camera_to_worlds.float().clone()
        poses[..., 3] *= self._rescale
        source, photos = self._source, []
        for index, viewmat in enumerate(viewmat_of(poses)):
            listed = Path(outputs.image_filenames[index])
            path, shrink = source.downscale.locate(listed)
            if not path.is_file():
                source.missing.append(listed)
                continue
            if frame := source.frames.get(listed):
                lens = frame.lens(path, source.downscale.factor // shrink)
                mask = frame.mask_path and source.downscale.locate(frame.mask_path, True)[0]
            else:
                lens = _parsed_lens(outputs, index)
                mask = outputs.mask_filenames[index] if outputs.mask_filenames else None
            photos.append(Photo.of(path, mask or None, viewmat, lens, shrink))
        return photos


def recognised(config: DataParserConfig) -> DataParserConfig:
    """The parser for what the folder holds, if it is not what the default parser expects."""
    data = Path(os.path.abspath(config.data))
    if not data.exists():
        raise CaptureError(f"{config.data} does not exist")
    config = replace(config, data=data)
    models = [
        Path(folder)
        for folder in _COLMAP_FOLDERS
        if any((data / folder / name).exists() for name in ("cameras.bin", "cameras.txt"))
    ]
    is_default = type(config) is NerfstudioDataParserConfig
    if is_default and data.is_dir() and not (data / "transforms.json").exists():
        if (data / "transforms_train.json").exists():
            config = _with_same_flags(config, BlenderDataParserConfig)
        elif models:
            config = _with_same_flags(config, ColmapDataParserConfig)
        else:
            raise CaptureError(
                f"{data} holds no transforms.json, no transforms_train.json, and no COLMAP model "
                f"in {', '.join(_COLMAP_FOLDERS[:-1])}"
            )
    if models and isinstance(config, ColmapDataParserConfig):
        named = config.colmap_path != ColmapDataParserConfig.colmap_path
        return config if named else replace(config, colmap_path=models[0])
    return config


def _with_same_flags(config: DataParserConfig, kind: type) -> DataParserConfig:
    """A `kind` of parser with those of `config`'s settings that the user changed."""
    default = NerfstudioDataParserConfig(load_3D_points=True)
    changed = {name: value for name, value in vars(config).items() if value != vars(default)[name]}
    changed["data"] = config.data
    if unknown := changed.keys() - {field.name for field in fields(kind)}:
        raise CaptureError(
            f"{config.data} needs {kind.__name__}, which has no {', '.join(sorted(unknown))}"
        )
    return kind(**changed)


def _usable_scale(outputs: DataparserOutputs) -> float:
    """1, or what brings a scene in millimetres or kilometres to an ordinary size."""
    positions = outputs.cameras.camera_to_worlds[..., 3]
    spread = float((positions - positions.mean(dim=0)).norm(dim=1).max())
    usable = spread == 0 or _USABLE_SPREAD[0] <= spread <= _USABLE_SPREAD[1]
    return 1.0 if usable else _RESCALED_SPREAD / spread


def _parsed_lens(outputs: DataparserOutputs, index: int) -> Lens:
    cameras = outputs.cameras
    size = int(cameras.width[index]), int(cameras.height[index])
    fx, fy, cx, cy = (float(getattr(cameras, name)[index]) for name in ("fx", "fy", "cx", "cy"))
    distortion = cameras.distortion_params
    return lens_of(
        outputs.image_filenames[index],
        CameraType(int(cameras.camera_type[index])),
        Lens(*size, fx, fy, cx, cy),
        [0.0] * 6 if distortion is None else distortion[index].tolist(),
    )
