"""Turns off each part of the default recipe, and scores on photos taken out of training.

python benchmarks/ablation.py bonsai:4 can:4 --page docs/results.md
"""

from __future__ import annotations

import json
import statistics
from dataclasses import fields
from pathlib import Path
from typing import Any

import tyro
from timing import now, publish, table

from aa_gaussians import Recipe, read_capture
from aa_gaussians.evaluation.levels import Scorer
from aa_gaussians.evaluation.lpips import Lpips
from aa_gaussians.native import backend
from aa_gaussians.training.corrections.exposure_guess import ExposureGuess
from aa_gaussians.training.loop import TrainingLoop
from aa_gaussians.training.loop_options import LoopOptions

HOLD_OUT_EVERY = 8
PARTS: dict[str, Any] = {
    "stereo_seeds": False,
    "clear_air": False,
    "learn_exposure": False,
    "find_sky": False,
    "split_long_axis": False,
    "prune_share": 0,
    "means_lr_by_size": 0,
    "l2_lambda": 0,
    "adam_beta2": 0.999,
}


def score(path: Path, level: int, steps: int, changes: dict[str, Any]) -> dict[str, float]:
    capture = read_capture(path, hold_out_every=HOLD_OUT_EVERY)
    recipe, options = (
        kind(**{each.name: changes[each.name] for each in fields(kind) if each.name in changes})
        for kind in (Recipe, LoopOptions)
    )
    device, start = backend.default_device(), now()
    loop = TrainingLoop(capture, "mip", steps, recipe, options, levels=[level], device=device)
    for _ in range(steps):
        loop.step()
    seconds = now() - start
    expose = ExposureGuess(loop.exposures.state_dict()) if loop.exposures else None
    lpips = Lpips(device=device)
    scorer = Scorer(loop.fitter.scene(), loop.background, [level], lpips=lpips, expose=expose)
    return scorer.summary(capture.eval_views) | {"seconds": seconds}


def main(
    captures: tuple[str, ...],
    /,
    steps: int = 3000,
    out: Path = Path("outputs/ablation"),
    page: Path | None = None,
) -> None:
    """Train each capture with each part off, unless OUT has that result, and make the table.

    Args:
        captures: Each as PATH:LEVEL.
        steps: The length of each run.
        out: Where each run's scores are kept.
        page: A Markdown file in which to rewrite the table between two <!-- ablation -->.
    """
    out.mkdir(parents=True, exist_ok=True)
    chosen = [(Path(path), int(level)) for path, level in (c.rsplit(":", 1) for c in captures)]

    def results(changes: dict[str, Any]) -> list[dict[str, float]]:
        found = []
        for path, level in chosen:
            file = out / f"{path.stem}-{level}-{steps}-{'-'.join(changes) or 'default'}.json"
            if not file.exists():
                file.write_text(json.dumps(score(path, level, steps, changes)))
            found.append(json.loads(file.read_text()))
        return found

    def mean(scores: list[dict[str, float]], name: str) -> float:
        return statistics.fmean(each[name] for each in scores)

    default = results({})
    rows = [["The default", *(f"{each['psnr']:.2f}" for each in default)]]
    rows[0] += [f"{mean(default, 'lpips'):.4f}", ""]
    for name, value in PARTS.items():
        changed = results({name: value})
        pairs = zip(changed, default, strict=True)
        rows.append(
            [
                f"`{name.replace('_', '-')} {value}`",
                *(f"{after['psnr'] - before['psnr']:+.2f}" for after, before in pairs),
                f"{mean(changed, 'lpips') - mean(default, 'lpips'):+.4f}",
                f"{mean(changed, 'seconds') / mean(default, 'seconds'):.2f}x",
            ]
        )
    names = [f"{path.stem}, level {level}" for path, level in chosen]
    publish(page, "ablation", table(["", *names, "LPIPS", "Time"], rows))


if __name__ == "__main__":
    tyro.cli(main)
