"""Which frames of a video are kept, and that they look as a player shows them."""

import av
import cv2
import numpy as np
import pytest
from footage import photograph, walk, write_video
from PIL import Image

from aa_gaussians.prepare.frame_choice import MOST_FRAMES, Measure, Meter, choose_frames
from aa_gaussians.prepare.video import extract_frames

BT709, BT2020, DISPLAY_P3, PQ, HLG = 1, 9, 12, 16, 18  # ITU-T H.273


def extracted(video, count=None):
    stills = extract_frames(video, video.parent, count, 1)
    return {int(s.name[6:12]): np.array(Image.open(video.parent / s.name), int) for s in stills}


def test_the_sharpest_frame_of_each_stretch_is_kept(tmp_path):
    frames = [photograph(pose) for pose in walk(200)[:30]]
    sharp = [2, 8, 15, 21, 27]
    frames = [f if n in sharp else cv2.blur(f, (5, 2)) for n, f in enumerate(frames)]
    assert list(extracted(write_video(tmp_path / "a.mp4", frames), 5)) == sharp


def test_a_pause_gives_one_frame_and_a_jolt_gives_none():
    measures = [Measure(100, 0.0 if 10 < n < 60 else 0.01) for n in range(100)]
    measures[80] = Measure(5, 0.01)
    assert choose_frames(measures) == [*range(11), *range(60, 80), *range(81, 100)]


def test_frames_of_a_long_video_are_spread_by_movement():
    chosen = np.array(choose_frames([Measure(1, 0.002)] * 5000 + [Measure(1, 0.008)] * 5000))
    assert len(chosen) == MOST_FRAMES and (chosen < 5000).sum() == pytest.approx(60, abs=1)


def test_a_very_slow_movement_adds_up():
    wide, meter = cv2.resize(photograph(walk(1)[0])[..., 0], (960, 540)), Meter()
    shifts = (np.array([[1, 0, 0.125 * n], [0, 1, 0]]) for n in range(40))
    measures = [meter(cv2.warpAffine(wide, shift, (960, 540))) for shift in shifts]
    assert len(choose_frames(measures)) >= 10


@pytest.mark.parametrize("turn", [90, 180, -90])
def test_frames_are_turned_upright(turn, tmp_path):
    shown = [photograph(pose) for pose in walk(40)[:4]]
    stored = [np.rot90(frame, -turn // 90) for frame in shown]
    video = write_video(tmp_path / "a.mov", stored, turn=turn, layout="yuv444p")
    assert np.abs(extracted(video)[2] - shown[2]).mean() < 4


def seen_as(rgb, folder, matrix=BT709, transfer=BT709, primaries=BT709, full=False):
    """The sRGB that comes of a 10-bit video with this R'G'B' signal, above a moving texture."""
    red, blue = {BT709: (0.2126, 0.0722), BT2020: (0.2627, 0.0593)}[matrix]
    luma = np.dot(rgb, [red, 1 - red - blue, blue])
    chroma = np.array([(rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    codes = [1023 * luma, *512 + 1023 * chroma] if full else [64 + 876 * luma, *512 + 896 * chroma]
    tags = {"colorspace": matrix, "color_trc": transfer, "color_primaries": primaries}
    tags["color_range"] = 2 if full else 1
    frames = []
    for pose in walk(40)[:4]:
        planes = 200 + 2 * photograph(pose).transpose(2, 0, 1).astype(np.uint16)
        planes[:, :32] = np.round(codes)[:, None, None]
        frames.append(frame := av.VideoFrame(*planes.shape[:0:-1], "yuv444p10le"))
        for plane, values in zip(frame.planes, planes, strict=True):
            plane.update(np.ascontiguousarray(values))
        for name, value in tags.items():
            setattr(frame, name, value)
    video = write_video(folder / "a.mp4", frames, "libx265", layout="yuv444p10le", **tags)
    return extracted(video)[0][8, 100].tolist()


@pytest.mark.parametrize("full", [False, True], ids=["limited range", "full range"])
def test_ordinary_video_keeps_its_colours(full, tmp_path):
    colour = np.array([220, 60, 30])
    assert seen_as(colour / 255, tmp_path, full=full) == pytest.approx(colour, abs=3)


def test_display_p3_video_is_converted(tmp_path):
    seen = seen_as(np.array([191, 109, 62]) / 255, tmp_path, primaries=DISPLAY_P3)
    assert seen == pytest.approx([204, 102, 51], abs=3)


# ITU-R BT.2408 gives the signals of an 18% grey card at 26 nits, and of paper white.
@pytest.mark.parametrize(("transfer", "grey", "white"), [(HLG, 0.38, 0.75), (PQ, 0.38, 0.58)])
def test_hdr_keeps_its_mid_tones_and_its_highlights(transfer, grey, white, tmp_path):
    def seen(*signal):
        return seen_as(np.array(signal), tmp_path, BT2020, transfer, BT2020)

    assert seen(grey, grey, grey) == pytest.approx([100] * 3, abs=4)  # 26/203 of white, in sRGB
    paper, lamp = (seen(*[signal] * 3)[1] for signal in (white, white + 0.1))
    assert 215 < paper < lamp - 8 < 247
    red, green, blue = seen(grey, 0.5 * grey, 0.5 * grey)  # redder than the same signal in sRGB
    assert red > 105 and green < 40 and blue < 50
