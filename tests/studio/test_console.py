"""What ns-train prints."""

import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from runs import train

from aa_gaussians.captures.thumbnails import thumbnail
from aa_gaussians.runs.forecast import seconds_left


def test_the_log_opens_with_the_capture_and_ends_with_scores_and_commands(plain, tmp_path, capsys):
    run = train(plain, tmp_path / "my runs", steps=2, model__color_corrected_metrics=True)
    lines = [line for line in capsys.readouterr().out.splitlines() if "--data alias" not in line]
    ours = next(index for index, line in enumerate(lines) if "Capture: " in line)
    assert ours <= 1 and any("cc_psnr" in line for line in lines)  # after nerfstudio's one remark
    view, export = (shlex.split(line.partition(":")[2]) for line in lines[-2:])
    assert view == ["ns-viewer", "--load-config", str(run / "config.yml")]
    assert export == ["aa-gaussians", "export", str(run), "scene.ply"]


def test_the_time_left_allows_for_the_growth_to_come():
    assert seconds_left(lambda step: (1e4, 1e3), 100, 1100, 0.02) == pytest.approx(20)

    def four_times_from_halfway(step):
        return (4e4, 4e3) if step >= 600 else (1e4, 1e3)

    # A millisecond of each step does not grow.
    assert seconds_left(four_times_from_halfway, 100, 1100, 0.021) == pytest.approx(51)
    assert seconds_left(four_times_from_halfway, 1100, 1100, 0.08) == 0


@pytest.mark.parametrize("turned", [False, True])
def test_a_thumbnail_is_the_photo_as_its_camera_sees_it(turned, tmp_path):
    pixels = np.zeros((900, 1600, 3), np.uint8)
    pixels[:, :800, 0] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn clockwise, so the left half is on top
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    small = thumbnail(SimpleNamespace(path=tmp_path / "a.jpg", turned=turned))
    assert small.shape == ((200, 113, 4) if turned else (113, 200, 4))
    assert (small[10, -10, 0] > 200) == turned and small[10, 10, 0] > 200
