"""`aa-gaussians fly`: a video of a scene."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import av
import numpy as np
from rich.progress import track

from aa_gaussians.camera import Camera
from aa_gaussians.export.source import Source
from aa_gaussians.gaussians import Gaussians, Triple
from aa_gaussians.native.backend import default_device
from aa_gaussians.rendering.render import render
from aa_gaussians.viewing import routes
from aa_gaussians.viewing.framing import first_view, guess_note, up_of
from aa_gaussians.viewing.pictures import Look, to_bytes

_SUFFIXES = (".mp4", ".mov", ".mkv")
_RADIANS_PER_SECOND = 0.7
_SHORTEST, _LONGEST = 4, 60  # seconds, unless they are given
_LARGEST_SIDE, _MOST_FPS, _MOST_SECONDS = 8192, 240, 3600


@dataclass(frozen=True)
class Flight:
    """Each field is the argument of `aa-gaussians fly` that has its name."""

    output: Path
    route: Literal["auto", "orbit", "cameras"] = "auto"
    seconds: float | None = None
    fps: int = 30
    size: tuple[int, int] | None = None
    up: Triple | None = None

    def __post_init__(self) -> None:
        if self.output.suffix.lower() not in _SUFFIXES or self.output.is_dir():
            raise ValueError(f"{self.output}: a video's name must end in {', '.join(_SUFFIXES)}")
        if self.seconds is not None and not 0 < self.seconds <= _MOST_SECONDS:
            raise ValueError(f"--seconds must be over 0 and at most {_MOST_SECONDS}")
        if not 1 <= self.fps <= _MOST_FPS:
            raise ValueError(f"--fps must be from 1 to {_MOST_FPS}, not {self.fps}")
        if self.size and any(side % 2 or not 2 <= side <= _LARGEST_SIDE for side in self.size):
            raise ValueError(f"--size needs two even numbers up to {_LARGEST_SIDE}: {self.size}")
        if self.up and not 0 < math.hypot(*self.up) < math.inf:
            raise ValueError(f"--up must be a direction, not {self.up}")

    def render(self, source: Source) -> None:
        scene, cameras = source.scene.for_viewing(default_device()), source.cameras
        route, where = self._route(scene, cameras)
        seconds = self.seconds or min(max(route.length / _RADIANS_PER_SECOND, _SHORTEST), _LONGEST)
        portrait = bool(cameras) and cameras[0].height > cameras[0].width
        width, height = self.size or ((720, 1280) if portrait else (1280, 720))

        views, look = route.views(max(1, round(seconds * self.fps))), Look.of(scene)
        background = scene.background or (0, 0, 0)
        images = (
            render(scene, view.camera(width, height), look.method, background, look.subpixels)
            for view in track(views, "Rendering", transient=True)
        )
        frames = (to_bytes(image.rgb) for image in images)
        _write_video(frames, self.output, self.fps, width, height)
        print(f"Wrote {len(views) / self.fps:.1f} s {where}, {width} x {height}, to {self.output}")

    def _route(self, scene: Gaussians, cameras: Sequence[Camera]) -> tuple[routes.Route, str]:
        if self.route == "cameras" and not cameras:
            raise ValueError("a splat file holds no cameras, so --route cameras needs a run")
        if self.up:
            up = np.array(self.up) / math.hypot(*self.up)
        else:
            up, known = up_of(scene, cameras)
            if not known:
                print(f"{guess_note(up)} If it is wrong, give --up.")
        view = first_view(scene, up, cameras)
        aimless = bool(cameras) and routes.subject_of(cameras, view) is None
        if self.route == "cameras" or (self.route == "auto" and aimless):
            return routes.along(cameras, view), "along the training cameras"
        return routes.around(scene, cameras, view), "around the scene"


def _write_video(
    frames: Iterable[np.ndarray], output: Path, fps: int, width: int, height: int
) -> None:
    """H.264 as browsers and phones play it. An earlier file stays until this one is whole."""
    output.parent.mkdir(parents=True, exist_ok=True)
    # The muxer opens the file again by name, to put the index first for streaming.
    with tempfile.TemporaryDirectory(prefix=".", dir=output.parent.absolute()) as folder:
        partial = Path(folder, f"video{output.suffix.lower()}")
        with av.open(str(partial), "w", options={"movflags": "+faststart"}) as container:
            stream = container.add_stream("libx264", fps, {"crf": "18", "preset": "veryfast"})
            codec = stream.codec_context
            codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
            codec.colorspace = codec.color_primaries = codec.color_trc = 1  # BT.709
            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        partial.replace(output)
