"""LPIPS (Zhang et al. 2018): how far apart two images are in a classifier's features."""

from __future__ import annotations

import os
import socket
from importlib.resources import files
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

Network = Literal["vgg", "alex"]

_VGG = ("timm/vgg16.tv_in1k", "model.safetensors")  # torchvision's weights, on Hugging Face
_COMPARED = {"vgg": (3, 8, 15, 22, 29), "alex": (1, 4, 7, 9, 11)}
"""The layers whose outputs are compared, by their places in torchvision's `features`."""
_SHIFT, _SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)  # ImageNet's, for [-1, 1]
_DOWNLOAD_TIMEOUT = 20.0


class LpipsUnavailable(RuntimeError):
    """The network's weights are neither on disk nor to be downloaded."""


def chosen_network() -> Network | None:
    """What AA_GAUSSIANS_LPIPS asks for. It is a variable because ns-eval takes no flag of ours."""
    choice = os.environ.get("AA_GAUSSIANS_LPIPS") or "vgg"
    if choice not in (*get_args(Network), "off"):
        raise ValueError(f"AA_GAUSSIANS_LPIPS must be vgg, alex or off, not {choice!r}")
    return None if choice == "off" else choice  # type: ignore[return-value]


class Lpips:
    """Scores [H, W, 3] images in [0, 1], as torchmetrics does.

    The network expects [-1, 1]. The papers' code does not `rescale` to that, and so scores lower.
    """

    def __init__(
        self,
        network: Network = "vgg",
        device: torch.device | str = "cpu",
        download: bool = True,
        rescale: bool = True,
    ) -> None:
        from torchvision import models

        download = download and not os.environ.get("AA_GAUSSIANS_OFFLINE")
        weights = _vgg_weights(download) if network == "vgg" else _alex_weights(download)
        with torch.device("meta"):  # no random weights are drawn, least of all the classifier's
            layers = (models.vgg16 if network == "vgg" else models.alexnet)().features
        wanted = {name: weights[f"features.{name}"] for name in layers.state_dict()}
        layers.load_state_dict(wanted, assign=True)
        layers = layers.to(device, memory_format=torch.channels_last)
        ends = [place + 1 for place in _COMPARED[network]]
        self._stages = [layers[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        learned = files("torchmetrics") / "functional/image/lpips_models" / f"{network}.pth"
        with learned.open("rb") as file:
            worths = torch.load(file, map_location=device, weights_only=True)
        self._worths = [worths[f"lin{i}.model.1.weight"].flatten() for i in range(len(ends))]
        self._rescale = rescale

    @torch.no_grad()
    def __call__(self, image: Tensor, truth: Tensor) -> float:
        """A stage at a time, since all of a large photo's features would take gigabytes."""
        pair, total = [self._input(image), self._input(truth)], 0.0
        for stage, worths in zip(self._stages, self._worths, strict=True):
            pair = [stage(each) for each in pair]
            apart = _unit(pair[0]).sub_(_unit(pair[1])).square_()
            total += float((apart @ worths).mean())
        return total

    def _input(self, image: Tensor) -> Tensor:
        image = 2 * image - 1 if self._rescale else image
        image = (image - image.new_tensor(_SHIFT)) / image.new_tensor(_SCALE)
        return image[None].permute(0, 3, 1, 2)


def _unit(features: Tensor) -> Tensor:
    """[1, C, H, W] as [H, W, C], with each pixel's features of length 1."""
    pixels = features[0].permute(1, 2, 0)
    return pixels * (pixels.norm(dim=-1, keepdim=True).square() + 1e-8).rsqrt()


def _vgg_weights(download: bool) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from safetensors.torch import load_file

    remedy = f"`hf download {' '.join(_VGG)}` gets them."
    on_disk = isinstance(try_to_load_from_cache(*_VGG), str)
    if not (on_disk or download):
        raise LpipsUnavailable(f"its weights are not on disk. {remedy}")
    try:
        return load_file(hf_hub_download(*_VGG, local_files_only=on_disk))
    except Exception as error:  # the hub, its HTTP library and safetensors share no other base
        raise LpipsUnavailable(f"its weights could not be had ({error}). {remedy}") from error


def _alex_weights(download: bool) -> dict[str, Tensor]:
    from torchvision.models import AlexNet_Weights

    url = AlexNet_Weights.DEFAULT.url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rsplit("/", 1)[1])
    remedy = f"Save {url} as {path} to get them."
    if not (path.exists() or download):
        raise LpipsUnavailable(f"its weights are not on disk. {remedy}")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)  # torch.hub would wait for ever
    try:
        return torch.hub.load_state_dict_from_url(url, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise LpipsUnavailable(f"its weights could not be had ({error}). {remedy}") from error
    finally:
        socket.setdefaulttimeout(timeout)
