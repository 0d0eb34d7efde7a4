"""The tables, plots and crops of the experiments that have finished."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from experiments import PROTOCOLS, PUBLISHED_PSNR, VARIANTS
from matplotlib.figure import Figure
from PIL import Image
from scipy.ndimage import uniform_filter
from timing import publish, table

from aa_gaussians.training.schedule import FULL_RUN

Result = dict[str, Any]
Results = dict[Path, Result]  # by the experiment's folder

_CROP = 0.25  # of the image's shorter side


def write_results(out: Path, page: Path | None = None) -> None:
    groups: dict[Path, Results] = defaultdict(dict)
    files = [file for variant in VARIANTS for file in out.glob(f"*/*/{variant}/result.json")]
    for file in files:
        groups[file.parents[1]][file.parent] = json.loads(file.read_text())
    sections = []
    for folder, results in sorted(groups.items()):
        first, protocol = next(iter(results.values())), folder.name
        levels = [level for level in PROTOCOLS[protocol][1] if f"psnr_d{level}" in first]
        stem = f"{folder.parent.name}-{protocol}"
        _plot(results, levels).savefig(out / f"{stem}-zoom.png")
        _crops(results, levels).savefig(out / f"{stem}-crops.png")
        title = "{scene}, {0}: {steps:,} steps, {views} test views".format(protocol, **first)
        title += f", photos at 1/{first['downscale']}" if first.get("downscale") else ""
        text = f"**{title}**\n\n{_table(results, protocol, levels)}"
        publish(page if page and f"<!-- {stem} -->" in page.read_text() else None, stem, text)
        sections += [text, f"![PSNR against zoom]({stem}-zoom.png)\n![Crops]({stem}-crops.png)\n"]
    (out / "results.md").write_text("\n".join(sections))


def _subdivides(result: Result, levels: list[int]) -> bool:
    return any(abs(result[f"psnr_d{n}"] - result[f"plain_d{n}"]) > 0.005 for n in levels)


def _row(r: Result, experiment: str, levels: list[int]) -> dict[str, str]:
    """Its cells by heading. What does not apply is empty."""
    in_full = r["steps"] == FULL_RUN and not (r.get("downscale") or r.get("max_gaussians"))
    published = PUBLISHED_PSNR.get(r["scene"], {}) if in_full else {}
    plain = statistics.fmean(r[f"plain_d{level}"] for level in levels)
    wide = next((r[f"plain_d{n}"] - r[f"wide_d{n}"] for n in levels if f"wide_d{n}" in r), None)
    subdivides = _subdivides(r, levels)
    unit, clock = ("Minutes", "seconds") if r["on_gpu"] else ("Core minutes", "cpu_seconds")
    decibels = {
        "PSNR": r["psnr"],
        "Published": published.get(experiment),
        **{f"1/{level}": r[f"psnr_d{level}"] for level in levels},
        "Plain": plain if subdivides else None,
        "Limit": r[f"limit_d{levels[-1]}"] if subdivides else None,
        "Wide loss": wide,
    }
    return {
        **{name: "" if x is None else f"{round(x, 2) + 0:.2f}" for name, x in decibels.items()},
        **{name.upper(): f"{r[name]:.4f}" if name in r else "" for name in ("ssim", "lpips")},
        "Gaussians": f"{r['gaussians']:,}",
        unit: f"{r[clock] / 60:.1f}" if clock in r else "",
        "Frames (ms)": " / ".join(f"{r[f'ms_d{level}']:.1f}" for level in levels),
    }


def _table(results: Results, protocol: str, levels: list[int]) -> str:
    rows = {f.name: _row(r, f"{protocol}/{f.name}", levels) for f, r in results.items()}
    headings = dict.fromkeys(key for row in rows.values() for key in row)
    used = [key for key in headings if any(row.get(key) for row in rows.values())]
    lines = ([name, *(row.get(key, "") for key in used)] for name, row in rows.items())
    return table(["", *used], lines)


def _plot(results: Results, levels: list[int]) -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes, ticks = figure.subplots(), [f"1/{level}" for level in levels]
    for folder, r in results.items():
        scores, plain = ([r[f"{key}_d{level}"] for level in levels] for key in ("psnr", "plain"))
        (line,) = axes.plot(ticks, scores, "o-", label=folder.name)
        if _subdivides(r, levels):
            label = f"{folder.name}, subpixels=1"
            axes.plot(ticks, plain, ":", color=line.get_color(), label=label)
    axes.set(xlabel="Size of the image", ylabel="PSNR (dB)")
    axes.legend(fontsize="small")
    return figure


def _crops(results: Results, levels: list[int]) -> Figure:
    """One place in the first test view: a row for each experiment, a column for each level."""
    first = next(iter(results))
    rows = [("photo", first, "truth")]
    for folder, r in results.items():
        rows.append((folder.name, folder, "image"))
        if _subdivides(r, levels):
            rows.append((f"{folder.name}, subpixels=1", folder, "plain"))
    box = _most_detailed(first / f"truth_d{levels[0]}.png") * levels[0] / levels[-1]
    box = np.concatenate([np.floor(box[:2]), np.ceil(box[2:])])  # whole pixels at every level
    figure = Figure(figsize=(2.1 * len(levels), 2 * len(rows) + 0.3), layout="constrained")
    grid = figure.subplots(len(rows), len(levels), squeeze=False)
    for row, (title, folder, kind) in zip(grid, rows, strict=True):
        for axes, level in zip(row, levels, strict=True):
            image = Image.open(folder / f"{kind}_d{level}.png")
            axes.imshow(image.crop(tuple(box * levels[-1] / level)), interpolation="nearest")
            axes.set(xticks=[], yticks=[], title=f"1/{level}" if kind == "truth" else "")
        row[0].set_ylabel(title)
    return figure


def _most_detailed(photo: Path) -> np.ndarray:
    """The left, top, right and bottom of the square in which neighbouring pixels differ most."""
    grey = np.asarray(Image.open(photo).convert("F"))
    side = max(int(_CROP * min(grey.shape)), 1)
    detail = uniform_filter(np.hypot(*np.gradient(grey)), side, origin=-(side // 2))
    detail = detail[: grey.shape[0] - side + 1, : grey.shape[1] - side + 1]
    top, left = np.unravel_index(detail.argmax(), detail.shape)
    return np.array([left, top, left + side, top + side])
