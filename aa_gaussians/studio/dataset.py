"""Photos as the dataset that ns-render, ns-export and the viewer ask for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras, CameraType
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.data.scene_box import SceneBox

from aa_gaussians.captures.capture import Capture
from aa_gaussians.captures.photos import Photo
from aa_gaussians.captures.pyramid import composite

_CAMERA_TYPES = {
    "pinhole": CameraType.PERSPECTIVE,
    "fisheye": CameraType.FISHEYE,
    "equirectangular": CameraType.EQUIRECTANGULAR,
}


class PhotoDataset(InputDataset):
    """The photos as they were taken, with their own lenses, so that renders line up with them."""

    def __init__(
        self,
        photos: Sequence[Photo],
        capture: Capture,
        read: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        super().__init__(outputs_of(photos, capture))
        self._background = capture.background or (0.0, 0.0, 0.0)
        self._read = read or (lambda index: photos[index].read()[0])

    def get_data(self, image_idx: int, image_type: str = "float32") -> dict:
        image = composite(self._read(image_idx), self._background)
        return {"image_idx": image_idx, "image": torch.from_numpy(image)}


def outputs_of(photos: Sequence[Photo], capture: Capture) -> DataparserOutputs:
    """Some of a capture's photos, as a parser of nerfstudio's would have described them."""
    return DataparserOutputs(
        image_filenames=[photo.path for photo in photos],
        cameras=_cameras_of(photos),
        alpha_color=None if capture.background is None else torch.tensor(capture.background),
        scene_box=SceneBox(torch.tensor([[-1.0] * 3, [1.0] * 3])),
        dataparser_transform=capture.transform,
        dataparser_scale=capture.scale,
    )


def _cameras_of(photos: Sequence[Photo]) -> Cameras:
    lenses = [photo.lens for photo in photos]
    poses = torch.linalg.inv(torch.stack([photo.viewmat for photo in photos]))[:, :3]
    poses[..., 1:3] *= -1  # OpenCV's axes to OpenGL's
    # nerfstudio's equirectangular focal length is pixels per half turn, not per radian.
    units = [math.pi if lens.projection == "equirectangular" else 1.0 for lens in lenses]

    def column(name: str) -> torch.Tensor:
        return torch.tensor([[getattr(lens, name)] for lens in lenses])

    return Cameras(
        camera_to_worlds=poses,
        fx=column("fx") * torch.tensor(units)[:, None],
        fy=column("fy") * torch.tensor(units)[:, None],
        cx=column("cx"),
        cy=column("cy"),
        width=column("width"),
        height=column("height"),
        distortion_params=torch.tensor(
            [lens.radial_polynomial() + lens.tangential for lens in lenses]
        ),
        camera_type=[_CAMERA_TYPES[lens.projection] for lens in lenses],
        metadata={},
    )
