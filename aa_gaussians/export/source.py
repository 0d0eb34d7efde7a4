"""What is exported: a scene, the cameras that saw it, and where it goes in the file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from scipy.spatial.transform import Rotation

from aa_gaussians.camera import Camera
from aa_gaussians.export.options import Coordinates
from aa_gaussians.export.views import centre_and_radius
from aa_gaussians.formats import load
from aa_gaussians.formats.similarity import Similarity
from aa_gaussians.gaussians import Gaussians, Triple
from aa_gaussians.method import MethodName
from aa_gaussians.runs.checkpoint import Run, load_run
from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.runs.saved_config import saved_flags
from aa_gaussians.upright import up_direction

_RUN_FILES = (".yml", ".yaml", ".ckpt")
_FARTHEST = 1000
"""Float32 blurs a scene whose centre is more than this many of its own radii from the origin."""
_WEB_UP = (0.0, -1.0, 0.0)
"""Viewers take a splat file's -y for up, as it is in a COLMAP model of level photos."""
_LEVEL = 5  # degrees


@dataclass(frozen=True)
class Source:
    scene: Gaussians  # on the CPU
    cameras: Sequence[Camera] = ()  # the training views; a file has none
    to_dataset: Similarity | None = None  # a file is in its dataset's coordinates already
    files: Sequence[Path] = ()  # what it was made from

    @staticmethod
    def of_run(run: Run) -> Source:
        up = tuple(up_direction(run.cameras).tolist())
        scene = replace(run.scene, up=up, background=run.background)
        return Source(scene, run.cameras, to_dataset(run), _named_files(run))

    @staticmethod
    def read(path: Path, method: MethodName | None = None) -> Source:
        """A run, by its folder, its config.yml or a checkpoint, or else a splat file."""
        metas = [path / name for name in ("meta.json", "lod-meta.json") if (path / name).is_file()]
        if metas or (path.is_file() and path.suffix.lower() not in _RUN_FILES):
            return Source(load(path, method), files=[path, *metas])
        if method is not None:
            raise ValueError("--method is for a file that does not name its own, and a run does")
        return Source.of_run(load_run(path))

    def placement(self, coordinates: Coordinates) -> tuple[Similarity, Triple | None]:
        """The way into the file's coordinates, and the dataset's point that is their origin."""
        identity, means = Similarity.identity(), self.scene.means
        if coordinates == "dataset" and self.to_dataset is None:
            return identity, self.scene.origin
        if coordinates == "model" and self.to_dataset is not None:
            return identity, None
        centre, radius = centre_and_radius(means[means.isfinite().all(dim=1)].double())
        if self.to_dataset is not None and coordinates == "dataset":
            return _near_origin(self.to_dataset, centre, radius)

        turn, scale = identity.turn, 1 / (radius or 1)
        if coordinates == "upright":
            if self.scene.up is None:
                print("The file does not record which way is up, so it is not turned.")
            least_turn = Rotation.align_vectors([_WEB_UP], [self.scene.up or _WEB_UP])[0]
            turn = torch.from_numpy(least_turn.as_matrix())
        return Similarity(turn, -scale * turn @ centre, scale), None


def lean_note(up: Triple | None, placement: Similarity) -> str | None:
    """One line of advice if web viewers, which ignore a file's own up, would show it askew."""
    if up is None:
        return None
    cosine = placement.turn.new_tensor(_WEB_UP) @ placement.turn @ placement.turn.new_tensor(up)
    degrees = float(cosine.clamp(-1, 1).acos().rad2deg())
    if degrees < _LEVEL:
        return None
    return (
        f"PlayCanvas and Spark will show this scene {degrees:.0f} degrees off upright. "
        "--coordinates upright levels it."
    )


def to_dataset(run: Run) -> Similarity:
    """From the coordinates that the run trained in to its dataset's own."""
    return Similarity.to_model(run.transform, run.scale).inverse()


def _named_files(run: Run) -> list[Path]:
    """Wherever a path among the run's settings may lead, such as its seed points."""
    try:
        flags, data = saved_flags(run.folder) if run.folder else {}, run.data
    except CheckpointError:  # the scene does not depend on its config.yml
        return []
    folders = [Path(folder) for folder in (data, flags.get("--launched-in")) if folder]
    paths = [value for value in flags.values() if isinstance(value, Path)]
    return [folder / path for folder in folders for path in paths]


def _near_origin(
    move: Similarity, centre: torch.Tensor, radius: float
) -> tuple[Similarity, Triple | None]:
    """The move, stopping short by a round offset if it would take the scene too far out."""
    centre, radius = move.points(centre), move.scale * radius
    if radius == 0 or centre.abs().max() <= _FARTHEST * radius:
        return move, None
    unit = 10 ** torch.tensor(radius, dtype=torch.float64).log10().floor()
    origin = (centre / unit).round() * unit
    x, y, z = (float(f"{value:.15g}") for value in origin.tolist())
    print(
        "The scene is too far out for float32, so the file's origin is the dataset's "
        f"{x:.15g} {y:.15g} {z:.15g}."
    )
    return replace(move, shift=move.shift - origin), (x, y, z)
