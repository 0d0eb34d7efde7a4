"""`aa-gaussians export`: from a run or a splat file to a splat file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from aa_gaussians.export.adapt import VIEWERS, draws_alike, second_guess, unadapted
from aa_gaussians.export.budget import Shrinker
from aa_gaussians.export.floaters import floaters
from aa_gaussians.export.guard import check_replaceable
from aa_gaussians.export.options import Options
from aa_gaussians.export.original import Original, overall
from aa_gaussians.export.portable import baked, drawable, needs_rates, viewer_note
from aa_gaussians.export.refit import pace_for, refit
from aa_gaussians.export.source import Source, lean_note
from aa_gaussians.export.views import centre_and_radius, views_of
from aa_gaussians.export.writer import Writer
from aa_gaussians.formats import FORMATS
from aa_gaussians.formats.streamed_sog import INDEX
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.native.backend import default_device
from aa_gaussians.runs.checkpoint import Run

_ADAPTING_STEPS, _SHRINKING_STEPS = 1000, 2000
_VISITS = 4  # to each camera, at the least
_VIEWS_TO_FIT, _VIEWS_TO_SCORE = 200, 24  # of a file, which has no cameras
_VIEWER_CEILING = 35
"""The least that Spark and PlayCanvas score against our image of a file with their own filter."""
_DEFAULTS = Options()


@dataclass(frozen=True)
class Written:
    paths: list[Path]  # the output, then the levels and the streamed SOG if they were asked for
    count: int  # Gaussians in the output
    psnr: float | None  # against the model's own images, where the output loses anything


def export_run(run: Run, output: Path, options: Options = _DEFAULTS) -> Written:
    return export(Source.of_run(run), output, options)


def export_scene(
    scene: Gaussians, output: Path, options: Options = _DEFAULTS, keep: Sequence[Path] = ()
) -> Written:
    """Export a scene that has no cameras. None of the files in `keep` is overwritten."""
    return export(Source(scene.to("cpu"), files=keep), output, options)


def export(source: Source, output: Path, options: Options = _DEFAULTS) -> Written:
    """Write the files, and print what was done. Nothing is written until every fit has ended."""
    options.check(output)
    paths = [output, *_level_paths(output, options.levels)]
    streamed = [_streamed_path(output)] if options.levels else []
    for path in paths + streamed:
        check_replaceable(path, source.files)
    output.parent.mkdir(parents=True, exist_ok=True)

    job = _Export(source, output, options)
    scenes = [job.finest()]
    for level in range(1, options.levels + 1):
        scenes.append(job.coarser(scenes[-1], level))

    separate = [] if streamed == [output] else paths
    psnrs = [job.score(scenes[level], level) for level in range(len(separate))]
    for level, path in enumerate(separate):
        job.write(scenes[level], path, level, psnrs[level])
    for path in streamed:
        job.writer.write_levels(scenes, path)
        print(f"Wrote all {len(scenes)} levels as one streamed SOG, {path}")
    if note := viewer_note(scenes[0].method):
        print(note)
    for_web = options.levels or job.writer.format is not FORMATS[".ply"]
    if for_web and (note := lean_note(source.scene.up, job.writer.placement)):
        print(note)
    return Written(separate + streamed, len(scenes[0]), psnrs[0] if psnrs else None)


def _split_name(output: Path) -> tuple[str, str]:
    length = max(len(ending) for ending in FORMATS if output.name.lower().endswith(ending))
    return output.name[:-length], output.name[-length:]


def _level_paths(output: Path, levels: int) -> list[Path]:
    """NAME.lod1.ply and so on. A loose SOG's files have fixed names, so each level has a folder."""
    name, ending = _split_name(output)
    if not ending.startswith("."):
        return [output.parent / f"lod{level + 1}" / output.name for level in range(levels)]
    return [output.with_name(f"{name}.lod{level + 1}{ending}") for level in range(levels)]


def _streamed_path(output: Path) -> Path:
    if output.name == INDEX:
        return output
    name, ending = _split_name(output)
    return output.parent / (f"{name}.lod" if ending.startswith(".") else "lod") / INDEX


class _Export:
    def __init__(self, source: Source, output: Path, options: Options) -> None:
        self.writer = Writer(source, output, options)
        self._source, self._options, self._viewer = source, options, options.viewer
        model = self._selected(source.scene)
        # Viewers draw a file that names no method as the original 3DGS does.
        self._model = replace(model, method=model.method or Method("classic"))

        has_room = self.writer.format.holds_rates and not options.levels
        needs_room = needs_rates(model.method) and model.sampling_rates is not None
        if needs_room and not has_room and self._viewer is None:
            self._viewer = "0.3" if output.suffix.lower() == ".spz" else "0.1"
            name = "A streamed SOG" if options.levels else self.writer.format.name
            print(
                f"{name} has no room for the sampling rates that this method needs, so the export "
                f"is adapted with --for {self._viewer}."
            )

    @cached_property
    def original(self) -> Original:
        options = self._options
        changes = (options.max_gaussians, options.max_megabytes, options.sh_degree, self._viewer)
        fits = options.levels or any(change is not None for change in changes)
        cameras = self._source.cameras or views_of(
            self._model, _VIEWS_TO_FIT if fits else _VIEWS_TO_SCORE
        )
        return Original(self._model.to(default_device()), cameras)

    def finest(self) -> Gaussians:
        """The scene for the output itself."""
        options, writer = self._options, self.writer
        if options.lossless:
            return self._model
        plain, start = self._starts()
        count = min(options.max_gaussians or len(start), len(start))
        limit = None if options.max_megabytes is None else int(options.max_megabytes * 1e6)
        if count < len(start) or limit is not None or options.levels:
            writer.refuse_hopeless(start, self.original)

        # Where the bytes are clearly the tighter budget, a fit to the count would be wasted.
        spread = start if count == len(start) else start[:: len(start) // count][:count]
        if limit is not None and writer.size(spread) > (1 if spread is start else 1.3) * limit:
            scene = self._shrinker(0).to_bytes(start, limit, writer.size)
            if len(scene) <= count:
                return scene
            start = scene
        if count < len(start):
            scene = self._shrinker(0).to_count(start, count)
        else:
            scene = self._refitted(plain, start)
        if limit is not None and writer.size(scene) > limit:
            return self._shrinker(0).to_bytes(scene, limit, writer.size)
        return scene

    def coarser(self, finer: Gaussians, level: int) -> Gaussians:
        return self._shrinker(level).to_count(finer, max(len(finer) // 4, 1))

    def score(self, scene: Gaussians, level: int) -> float | None:
        """The PSNR of the scene's file against the model, unless it loses nothing."""
        changed = len(scene) < len(self._model) or scene.sh_degree < self._model.sh_degree
        if self.writer.format.exact and not changed and self._viewer is None:
            return None
        return self.writer.score(scene, self.original, level)

    def write(self, scene: Gaussians, path: Path, level: int, psnr: float | None) -> None:
        writer = self.writer
        writer.write(scene, path)
        if note := writer.notes.get(scene):
            print(note)
        size = "" if writer.loose else f" ({path.stat().st_size / 1e6:.2f} MB)"
        print(f"Wrote {len(scene):,} Gaussians to {path}{size}")
        if psnr is None:
            return
        where = "this file" if self._viewer is None else f"a viewer with 2D filter {self._viewer}"
        zoom = f" at 1/{1 << level} of their size" if level else ""
        print(f"PSNR against the model's own images{zoom}, in {where}: {psnr:.1f} dB")
        if self._options.viewer is not None and psnr > _VIEWER_CEILING and level == 0:
            print("A web viewer's own rounding and cut-offs usually limit that to 35 to 42 dB.")

    def _selected(self, scene: Gaussians) -> Gaussians:
        """The Gaussians that are wanted. Every fit and score takes these for the whole model."""
        options, cameras = self._options, self._source.cameras
        # A file's faint Gaussians are kept, so that converting it changes nothing but the format.
        scene = drawable(scene, keep_faint=options.lossless or not cameras)
        wanted = torch.ones(len(scene), dtype=torch.bool)
        if options.box is not None:
            points = self.writer.placement.points(scene.means)
            wanted = options.box.contains(points)
            if not wanted.any():
                centre, radius = centre_and_radius(points)
                raise ValueError(
                    f"the crop box holds no Gaussian. Half of them lie within {radius:.3g} of "
                    + " ".join(f"{value:.6g}" for value in centre.tolist())
                )
            print(f"The crop box holds {int(wanted.sum()):,} of {len(scene):,} Gaussians.")
        if options.remove_floaters:
            floating = wanted & floaters(scene, cameras)
            print(f"Removed {int(floating.sum()):,} floaters.")
            wanted &= ~floating
        return scene if wanted.all() else drawable(scene[wanted], keep_faint=True)

    def _starts(self) -> tuple[Gaussians, Gaussians]:
        """The export with no fit, and the best scene to start a fit from."""
        model, degree = self._model, self._options.sh_degree
        if degree is not None and degree < model.sh_degree:
            model = replace(model, sh=model.sh[:, : (degree + 1) ** 2].contiguous())
        if self._viewer is None:
            return (baked(model),) * 2
        viewer = VIEWERS[self._viewer]
        plain = unadapted(model, viewer)
        if not self._adapts or self._options.steps == 0:
            return plain, plain
        return plain, max(plain, second_guess(model, viewer), key=self.original.psnr)

    @property
    def _adapts(self) -> bool:
        method = self._model.method or Method()
        return self._viewer is not None and not draws_alike(method, VIEWERS[self._viewer])

    def _refitted(self, plain: Gaussians, start: Gaussians) -> Gaussians:
        """The fit, if it beats the plain export once both are rounded as the file will be."""
        steps = _ADAPTING_STEPS if self._options.steps is None else self._options.steps
        plain = self._held(plain, 0)
        if steps == 0 or not (self._adapts or start.sh_degree < self._model.sh_degree):
            return plain
        original, as_written = self.original, self.writer.as_written
        before = original.psnrs(as_written(plain))
        lead = "Unadapted, such a viewer would show" if self._adapts else "With no fit it scores"
        print(f"{lead} {overall(before):.1f} dB.")
        fitted = refit(start, original, steps, pace=pace_for(original.psnr(start)))
        fitted = self._held(max(start, fitted, key=original.psnr), 0)
        after = original.psnrs(as_written(fitted))
        if overall(after) > overall(before) and (after - before).median() > 0:
            return fitted
        print("The fit did not improve on that, so it is not used. More --steps may.")
        return plain

    def _shrinker(self, level: int) -> Shrinker:
        usual = max(_SHRINKING_STEPS, _VISITS * len(self._source.cameras))
        steps = usual if self._options.steps is None else self._options.steps
        return Shrinker(self.original, steps, level, lambda scene: self._held(scene, level))

    def _held(self, scene: Gaussians, level: int) -> Gaussians:
        return scene if self.writer.format.exact else self.writer.held(scene, self.original, level)
