"""Photos and videos of a ray-traced room whose walls have texture enough to match."""

import math
from fractions import Fraction
from functools import cache

import av
import cv2
import numpy as np
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT, FOCAL = 224, 160, 170.0
ROOM = np.array([2.0, 1.2, 2.5])  # half its sides; y is down


@cache
def _texture(seed):
    random = np.random.default_rng(seed)
    layers = (random.normal(size=(side, side, 3)) for side in (24, 64, 128))
    total = sum(cv2.resize(layer, (768, 768), interpolation=cv2.INTER_CUBIC) for layer in layers)
    return (128 + 40 * total).clip(0, 255).astype(np.uint8)


def walk(count, step=1.0):
    """Poses (rotation to the world, position) that step sideways, turn, and look a little down."""
    return [
        (
            Rotation.from_euler("YX", [-35 * t, -14 + 6 * math.sin(5 * t)], degrees=True),
            step * np.array([1.2 * t, 0.15 * math.sin(4 * t), -0.8 + 0.5 * t * t]),
        )
        for t in np.linspace(-1, 1, count)
    ]


def photograph(pose, room=0, barrel=0.0):
    rotation, eye = pose
    u, v = np.meshgrid(np.arange(WIDTH) + 0.5 - WIDTH / 2, np.arange(HEIGHT) + 0.5 - HEIGHT / 2)
    rays = np.dstack([u, v, FOCAL - barrel * (u * u + v * v) / FOCAL]) @ rotation.as_matrix().T
    reach = (np.sign(rays) * ROOM - eye) / rays
    x, y, z = (eye + reach.min(axis=2, keepdims=True) * rays).transpose(2, 0, 1)
    wall = reach.argmin(axis=2)
    across = np.choose(wall, [np.sign(x) * (4.5 - z), x, x])
    down = np.choose(wall, [y, np.sign(y) * (3.7 - z), y])
    column, row = ((384 + 60 * each).astype(np.float32) for each in (across, down))
    return cv2.remap(_texture(room), column, row, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)


def write_video(path, frames, codec="libx264", turn=0, layout="yuv420p", options=None, **tags):
    """`frames` are RGB pixels or coded frames. A player turns them `turn` degrees anticlockwise."""
    frames = [
        each if isinstance(each, av.VideoFrame) else av.VideoFrame.from_ndarray(each.copy())
        for each in frames
    ]
    with av.open(str(path), "w", options=options) as container:
        quiet = {"x265-params": "log-level=none:pools=none:frame-threads=1"}
        settings = {"crf": "10", "preset": "ultrafast", **(quiet if codec == "libx265" else {})}
        stream = container.add_stream(codec, Fraction(30), options=settings)
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, layout
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        stream.set_display_rotation(turn)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path
