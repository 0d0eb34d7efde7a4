"""A capture, read as the flags of one of nerfstudio's parsers ask."""

from __future__ import annotations

import os
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nerfstudio.cameras.cameras import CameraType
from nerfstudio.data.dataparsers.base_dataparser import DataParserConfig, DataparserOutputs
from nerfstudio.data.dataparsers.blender_dataparser import BlenderDataParserConfig
from nerfstudio.data.dataparsers.colmap_dataparser import ColmapDataParserConfig
from nerfstudio.data.dataparsers.instant_ngp_dataparser import InstantNGPDataParserConfig
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from nerfstudio.utils.colors import get_color

from aa_gaussians.captures.calibration import lens_from_keys
from aa_gaussians.captures.capture import Capture, EvalSplit
from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.listing import Entry, Listing, Points
from aa_gaussians.captures.options import Kind, ReadOptions
from aa_gaussians.captures.reading import kind_of, read_capture
from aa_gaussians.captures.stored import StoredCapture
from aa_gaussians.protocol import OURS, Protocol

_KINDS: dict[type, Kind | None] = {
    NerfstudioDataParserConfig: None,  # the default parser, which stands for whatever is found
    InstantNGPDataParserConfig: "instant-ngp",
    BlenderDataParserConfig: "blender",
    ColmapDataParserConfig: "colmap",
}


def check_location(config: DataParserConfig) -> None:
    """Refuse at once what is no dataset at all."""
    if type(config) in _KINDS:
        kind_of(config.data, ReadOptions(**_options_of(config)))
    elif not config.data.exists():
        raise CaptureError(f"{config.data} does not exist")


def capture_of(
    config: DataParserConfig,
    split: EvalSplit = "test",
    protocol: Protocol = OURS,
    stored: StoredCapture | None = None,
    **options: Any,
) -> Capture:
    """Our own readers stand in for the four parsers that they know. Any other is run as it is."""
    check_location(config)
    if type(config) not in _KINDS:
        listing = _parsed_listing(replace(config, data=Path(os.path.abspath(config.data))), split)
        return Capture(listing, ReadOptions(**options), split, protocol, stored)
    capture = read_capture(config.data, protocol, split, stored, **_options_of(config), **options)
    if isinstance(config, BlenderDataParserConfig):
        colour = config.alpha_color
        capture.background = None if colour is None else tuple(get_color(colour).tolist())
    return capture


def _options_of(config: DataParserConfig) -> dict[str, Any]:
    """The flags that differ from the parser's defaults, which leaves the rest to the dataset."""
    if getattr(config, "tiling_factor", 1) != 1:
        raise CaptureError("tiling_factor is not supported: training takes photos of any size")
    default = type(config)()
    options = {
        field.name: getattr(config, field.name)
        for field in fields(ReadOptions)
        if getattr(config, field.name, None) != getattr(default, field.name, None)
    }
    options["kind"] = _KINDS[type(config)]
    options["load_3D_points"] = getattr(config, "load_3D_points", True)
    if isinstance(config, InstantNGPDataParserConfig):
        options["scale_factor"] = config.scene_scale
    return options


def _parsed_listing(config: DataParserConfig, split: EvalSplit) -> Listing:
    parser = config.setup()
    outputs = parser.get_dataparser_outputs("train")
    splits = {"train": _entries(outputs, config.data)}
    splits[split] = _entries(parser.get_dataparser_outputs(split), config.data)
    to_listed = np.eye(4)
    to_listed[:3] = outputs.dataparser_scale * outputs.dataparser_transform[:3].double().numpy()
    metadata, colour = outputs.metadata or {}, outputs.alpha_color
    listing = Listing(
        f"{config.data}, by {type(parser).__name__}",
        config.data,
        splits["train"] + splits[split],
        named_splits=splits,
        listed_from_dataset=to_listed,
        depth_unit=metadata.get("depth_unit_scale_factor"),
        background=None if colour is None else tuple(colour.tolist()),
        normalised=False,
        is_partial=True,
    )
    if "points3D_xyz" in metadata:
        positions, colours = metadata["points3D_xyz"].double().numpy(), metadata["points3D_rgb"]
        colours = colours.numpy() / 255 if len(colours) == len(positions) else None
        listing.points = lambda: Points(positions, colours, "the parser")
    return listing


def _entries(outputs: DataparserOutputs, data: Path) -> list[Entry]:
    cameras, entries = outputs.cameras, []
    depths = (outputs.metadata or {}).get("depth_filenames")
    names = {"fl_x": "fx", "fl_y": "fy", "cx": "cx", "cy": "cy", "w": "width", "h": "height"}
    for index, path in enumerate(map(Path, outputs.image_filenames)):
        keys = {key: getattr(cameras, name)[index].item() for key, name in names.items()}
        keys["camera_model"] = CameraType(int(cameras.camera_type[index])).name
        if cameras.distortion_params is not None:
            keys["distortion_params"] = cameras.distortion_params[index].tolist()
        entries.append(
            Entry(
                Path(os.path.relpath(path, data)).as_posix(),
                path,
                cameras.camera_to_worlds[index].numpy(),
                partial(lens_from_keys, path, {}, keys),
                Path(outputs.mask_filenames[index]) if outputs.mask_filenames else None,
                Path(depths[index]) if depths else None,
            )
        )
    return entries
