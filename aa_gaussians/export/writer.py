"""Taking a scene into a file's coordinates and range, and then into the file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from weakref import WeakKeyDictionary

from aa_gaussians.atomic import replacing
from aa_gaussians.export.options import Options
from aa_gaussians.export.original import Original
from aa_gaussians.export.refit import refit
from aa_gaussians.export.source import Source
from aa_gaussians.formats import encode, format_of, load, save, save_levels, within_range
from aa_gaussians.gaussians import Gaussians

_UNSEEN = 50
"""A change is invisible if it leaves this PSNR in every view: it is under one step of 8 bits."""
_SLIGHT, _BEYOND_REPAIR, _NOTICEABLE = 42, 25, 3  # dB
_REPAIR_ROUNDS, _REPAIR_STEPS, _REPAIR_PACE = 4, 50, 0.1


class Writer:
    """Writes files in one format. The scenes that it is given are in the source's coordinates."""

    def __init__(self, source: Source, output: Path, options: Options) -> None:
        self.output, self.format, self._options = output, format_of(output), options
        self.placement, self._origin = source.placement(options.coordinates)
        # A file that named no method is not given one, unless it is adapted to a viewer.
        self._unnamed = source.scene.method is None and options.viewer is None
        self.notes: WeakKeyDictionary[Gaussians, str] = WeakKeyDictionary()
        self.loose = self.format.write is None  # its other files lie beside it
        # Encoding may take seconds, and a size that was measured must be the size that is written.
        self._encoded: WeakKeyDictionary[Gaussians, bytes] = WeakKeyDictionary()

    def held(self, scene: Gaussians, original: Original, level: int) -> Gaussians:
        """A scene that looks the same and has no value out of the format's range, or an error."""
        nearest, found = self._nearest(scene)
        if not found:
            return scene
        cameras = [camera.scaled(0.5**level) for camera in original.cameras]
        unclamped = Original(scene.to(original.model.means.device), cameras)
        psnr = float(unclamped.psnrs(nearest).min())
        if _BEYOND_REPAIR < psnr < _UNSEEN and self._options.steps != 0:
            # Opacity can often make up for colour, and one Gaussian for its neighbour.
            repaired = nearest
            for seed in range(_REPAIR_ROUNDS):
                repaired = refit(repaired, unclamped, _REPAIR_STEPS, pace=_REPAIR_PACE, seed=seed)
                repaired = self._nearest(repaired)[0]
            if (gained := float(unclamped.psnrs(repaired).min())) > psnr:
                nearest, psnr = repaired, gained
        if psnr < _SLIGHT:
            raise _out_of_range(found, psnr)
        self.notes[nearest] = f"{found}. Brought into range, they leave {psnr:.1f} dB or more."
        return nearest

    def refuse_hopeless(self, scene: Gaussians, original: Original) -> None:
        """Raise now what `held` would raise after a long fit."""
        nearest, found = self._nearest(scene)
        if found:
            psnr = original.psnr(nearest)
            if psnr < _BEYOND_REPAIR and psnr < original.psnr(scene) - _NOTICEABLE:
                raise _out_of_range(found, psnr)

    def score(self, scene: Gaussians, original: Original, level: int) -> float:
        """The PSNR that the file will have. A scene that the rounding would ruin is refused."""
        psnr = original.psnr(self.as_written(scene), level)
        if psnr < _BEYOND_REPAIR and psnr < original.psnr(scene, level) - _NOTICEABLE:
            raise ValueError(
                f"{self.format.name}'s rounding would leave only {psnr:.1f} dB, so nothing is "
                "written. If the scene lies far from its origin, pass --coordinates model; if a "
                "few Gaussians lie far from the rest, crop it. A .ply holds any value."
            )
        return psnr

    def size(self, scene: Gaussians) -> int:
        """How many bytes the scene would take."""
        if not self.loose:
            return len(self._bytes(scene))
        with TemporaryDirectory() as folder:
            self.write(scene, Path(folder, self.output.name))
            return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())

    def as_written(self, scene: Gaussians) -> Gaussians:
        """The scene with the format's rounding, back in the source's coordinates."""
        if self.format.exact:
            return scene
        with TemporaryDirectory() as folder:
            path = Path(folder, self.output.name)
            if not self.loose:
                self._bytes(scene)
            self.write(scene, path)
            return replace(self.placement.inverse()(load(path)), method=scene.method)

    def write(self, scene: Gaussians, path: Path) -> None:
        if scene in self._encoded:
            with replacing(path) as stream:
                stream.write(self._encoded[scene])
        else:
            save(self._placed(scene), path, spz_version=self._options.spz_version)

    def write_levels(self, levels: Sequence[Gaussians], path: Path) -> None:
        save_levels([self._placed(level, path) for level in levels], path)

    def _bytes(self, scene: Gaussians) -> bytes:
        if scene in self._encoded:
            return self._encoded[scene]
        data = encode(self._placed(scene), self.output, spz_version=self._options.spz_version)
        if not self.format.exact:
            self._encoded[scene] = data
        return data

    def _placed(self, scene: Gaussians, path: Path | None = None) -> Gaussians:
        """`held` has judged the scene, so only the last bit of a value at a limit can move here."""
        placed = replace(self.placement(scene), origin=self._origin)
        placed = replace(placed, method=None) if self._unnamed else placed
        return within_range(placed, path or self.output)[0]

    def _nearest(self, scene: Gaussians) -> tuple[Gaussians, str]:
        """The nearest scene in range, and what had to move."""
        if self.format.exact:
            return scene, ""
        nearest, notes = within_range(self.placement(scene), self.output)
        if not notes:
            return scene, ""
        found = f"For {self.format.name}, the scene has {' and '.join(notes)}"
        return self.placement.inverse()(nearest), found


def _out_of_range(found: str, psnr: float) -> ValueError:
    return ValueError(
        f"{found}. Brought into range, they would leave only {psnr:.1f} dB, so nothing is written. "
        "If its units are very small or large, as millimetres are, pass --coordinates model to "
        "write it at an ordinary size. A .ply holds any value."
    )
