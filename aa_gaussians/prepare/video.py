"""A video's frames as stills: the sharpest ones, upright and in sRGB."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.prepare import hdr
from aa_gaussians.prepare.frame_choice import Meter, choose_frames
from aa_gaussians.prepare.progress import stage
from aa_gaussians.prepare.stills import Still, save_jpeg

_MEASURING_SIDE = 960
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_SLACK_SECONDS = 0.25
"""A whole video's last packet ends about this near to the length that its header states."""


def extract_frames(video: Path, images: Path, count: int | None, threads: int) -> list[Still]:
    total, meter, scaler = _count_frames(video), Meter(), VideoReformatter()
    measures = []
    with stage("Judging frames", total) as advance:
        for frame, _ in _frames(video, threads):
            ratio = min(1.0, _MEASURING_SIDE / max(frame.width, frame.height))
            size = round(frame.width * ratio), round(frame.height * ratio)
            grey = scaler.reformat(frame, *size, "gray", interpolation="AREA", threads=1)
            measures.append(meter(np.ascontiguousarray(grey.to_ndarray())))
            advance(1)
    if len(measures) < 3:
        raise CaptureError(
            f"{video} is no video of 3 frames or more. For photos, name their folder"
        )
    chosen = set(choose_frames(measures, count))
    if len(chosen) < 3:
        raise CaptureError(
            f"{video} has no parallax: the picture does not move. "
            "Depth comes from seeing things from different places, so walk around the subject"
        )

    stills, scaler = [], VideoReformatter()
    with stage("Saving frames", len(chosen)) as advance:
        for index, (frame, pixel_aspect) in enumerate(_frames(video, threads)):
            if index in chosen:
                image = Image.fromarray(upright_srgb(frame, scaler, pixel_aspect))
                stills.append(Still(f"frame_{index:06d}.jpg", image.size))
                save_jpeg(image, images / stills[-1].name)
                advance(1)
    remarks = [f"{stills[0].size[0]}x{stills[0].size[1]}"]
    remarks += ["turned upright"] if frame.rotation else []
    remarks += ["HDR mapped to sRGB"] if frame.color_trc in (hdr.PQ, hdr.HLG) else []
    print(f"Took the {len(stills)} sharpest of {len(measures)} frames ({', '.join(remarks)})")
    return stills


def upright_srgb(frame: av.VideoFrame, scaler: VideoReformatter, pixel_aspect: float) -> np.ndarray:
    """uint8 [H, W, 3] with square pixels, as a player shows the frame."""
    colours = int(frame.color_trc), int(frame.color_primaries)
    convert = hdr.needs_conversion(*colours)
    size = round(frame.width * pixel_aspect), frame.height
    layout = "rgb48le" if convert else "rgb24"
    pixels = scaler.reformat(frame, *size, layout, interpolation=_EXACT, threads=1).to_ndarray()
    pixels = hdr.to_srgb(pixels, *colours) if convert else pixels
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


@contextmanager
def _opened(video: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    # As a file object, since FFmpeg would take a name with a colon in it for an address.
    with video.open("rb") as file:
        try:
            with av.open(file, "r") as container:
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream):
                    raise CaptureError(f"{video} has no picture")
                yield container, stream
        except (av.FFmpegError, OSError) as error:
            raise CaptureError(
                f"{video} cannot be read as a video ({error.strerror}). It is truncated or "
                "damaged, or it is another kind of file. If a copy stopped early, make it again"
            ) from error


def _count_frames(video: Path) -> int:
    """Reads the whole file without decoding it, and so refuses a truncated one at once."""
    count, end, broken = 0, 0.0, False
    with _opened(video) as (container, stream):
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.size and packet.stream_index == stream.index:
                count, broken = count + 1, packet.is_corrupt
        stated = (container.duration or 0) / av.time_base
        slack = _SLACK_SECONDS + 1 / float(stream.average_rate or 30)
    if broken or end < stated - slack:
        raise CaptureError(
            f"{video} is truncated: it ends after {end:.1f} of its {stated:.1f} seconds. Copy it "
            "again, or keep the part that is there with `ffmpeg -i VIDEO -crf 12 part.mp4`"
        )
    return count


def _frames(video: Path, threads: int) -> Iterator[tuple[av.VideoFrame, float]]:
    """Each frame, and the width of its pixels over their height."""
    with _opened(video) as (container, stream):
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        for frame in container.decode(stream):
            yield frame, pixel_aspect
