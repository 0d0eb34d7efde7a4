"""What each splat format keeps, and SOG's speed, size and quality beside splat-transform's.

python benchmarks/formats.py fidelity RUN_OR_FILE
python benchmarks/formats.py speed RUN_OR_FILE
python benchmarks/formats.py sog RUN_OR_FILE --count 1000000

splat-transform comes from `npm ci --ignore-scripts --prefix tests`. Times are CPU seconds.
"""

from __future__ import annotations

import json
import math
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import tyro
from scipy.spatial.transform import Rotation
from timing import table

from aa_gaussians import Camera, Gaussians, formats, render
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.export.source import Source
from aa_gaussians.export.views import centre_and_radius, views_of
from aa_gaussians.formats.common import joined
from aa_gaussians.formats.similarity import Similarity

_PROGRAM = Path(__file__).resolve().parents[1] / "tests/node_modules/.bin/splat-transform"
_PEER = [str(_PROGRAM), "--gpu", "cpu", "--quiet", "--overwrite"]
_OURS = "from aa_gaussians.cli import main; main()"
_CAP_PALETTE = "from aa_gaussians.formats import sog_writer; sog_writer._LARGEST_PALETTE = {}; "
_NAMES = ["a.ply", "a.glb", "a.compressed.ply", "a.spz", "a.sog", "lod-meta.json"]
_VIEWS, _SPACING = 8, 12  # copies lie this many radii apart

# A process starts with its parent's peak memory as its own, so a small one stands between.
_METER = """
import json, resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
code = subprocess.call(sys.argv[2:], stdout=sys.stderr)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([code, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024]))
"""


@dataclass
class Subject:
    scene: Gaussians
    cameras: list[Camera]

    @staticmethod
    def read(path: Path) -> Subject:
        source = Source.read(path)
        cameras = list(source.cameras or views_of(source.scene, _VIEWS))
        return Subject(source.scene.baked(), cameras[:: max(len(cameras) // _VIEWS, 1)][:_VIEWS])

    def resized(self, count: int) -> Subject:
        """Its middle part, or copies side by side. Each is turned, so that no values repeat."""
        centre, radius = centre_and_radius(self.scene.means)
        parts = [self.scene[(self.scene.means - centre).norm(dim=1).argsort()]]
        copies = math.ceil(count / len(self.scene))
        side = math.ceil(copies ** (1 / 3))
        for index in range(1, copies):
            turn = torch.tensor(Rotation.random(random_state=index).as_matrix())
            place = torch.tensor([index % side, index // side % side, index // side**2])
            shift = centre + _SPACING * radius * place - turn @ centre.double()
            parts.append(Similarity(turn, shift)(parts[0]))
        return replace(self, scene=joined(parts)[:count])

    def images(self, scene: Gaussians) -> torch.Tensor:
        drawn = [render(scene, camera, self.scene.method).rgb for camera in self.cameras]
        return torch.cat([image.flatten() for image in drawn]).clamp(0, 1)


def fidelity(source: Path, /) -> None:
    """Each format's size, and its PSNR against the original when read back by each program."""
    subject, rows = Subject.read(source), []
    original = subject.images(subject.scene)
    for name in _NAMES:
        with TemporaryDirectory() as folder:
            path, theirs = Path(folder, name), Path(folder, "theirs.ply")
            nearest, moved = formats.within_range(subject.scene, path)
            formats.save(nearest, path)
            size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
            subprocess.run([*_PEER, path, theirs], check=True)
            scores = [psnr(subject.images(formats.load(file)), original) for file in (path, theirs)]
        numbers = [f"{value:.1f}" for value in (size / 1e6, *scores)]
        rows.append([formats.format_of(name).name, *numbers, "; ".join(moved)])
    print(f"{len(subject.scene):,} Gaussians of SH degree {subject.scene.sh_degree}")
    print(table(["Format", "MB", "dB, ours", "dB, splat-transform", "Out of range"], rows))


def speed(source: Path, /, count: int = 1_000_000) -> None:
    """The time of `save` and of `load` for each format."""
    scene, rows = Subject.read(source).resized(count).scene, []
    for name in _NAMES:
        with TemporaryDirectory() as folder:
            nearest, start = formats.within_range(scene, name)[0], time.process_time()
            formats.save(nearest, Path(folder, name))
            saved = time.process_time()
            formats.load(Path(folder, name))
            seconds = [f"{saved - start:.1f}", f"{time.process_time() - saved:.1f}"]
        rows.append([formats.format_of(name).name, *seconds])
    print(table(["Format", "save", "load"], rows))


def sog(
    source: Path,
    /,
    count: int = 1_000_000,
    sh_degree: int = 3,
    peer: bool = True,
    palette: int | None = None,
    limit: int = 600,
) -> None:
    """Convert one PLY to SOG with each program's command, from its start to its end.

    Args:
        source: A run or a splat file, which is cut or copied to the count.
        count: Gaussians in the PLY.
        sh_degree: The highest SH degree that is kept.
        peer: Whether to run splat-transform too.
        palette: The most SH palette entries for both programs, in place of their own choice.
        limit: CPU seconds after which a program is stopped.
    """
    subject = Subject.read(source)
    subject.scene.sh = subject.scene.sh[:, : (sh_degree + 1) ** 2].contiguous()
    subject, rows = subject.resized(count), []
    original = subject.images(subject.scene)
    script, flags = _OURS, []
    if palette is not None:
        script, flags = _CAP_PALETTE.format(palette) + _OURS, ["--sh-palette-size", str(palette)]
    commands = {"aa-gaussians export": [sys.executable, "-c", script, "export"]}
    if peer:
        commands["splat-transform"] = [*_PEER, *flags]
    with TemporaryDirectory() as folder:
        given, written = Path(folder, "a.ply"), Path(folder, "a.sog")
        formats.save(subject.scene, given)
        subject.scene = subject.scene[:0].map(torch.clone)  # leaves the memory to the programs
        for name, command in commands.items():
            metered = [sys.executable, "-c", _METER, str(limit), *command, given, written]
            code, seconds, memory = json.loads(subprocess.check_output(metered))
            result = ["stopped" if code == -signal.SIGKILL else "failed", ""]
            if code == 0:
                score = psnr(subject.images(formats.load(written)), original)
                result = [f"{written.stat().st_size / 1e6:.2f}", f"{score:.1f}"]
            written.unlink(missing_ok=True)
            rows.append([name, f"{seconds:.1f}", f"{memory / 1e9:.1f}", *result])
    print(table(["Program", "CPU s", "Peak GB", "MB", "dB"], rows))


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"fidelity": fidelity, "speed": speed, "sog": sog})
