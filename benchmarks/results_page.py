"""The table, plots and crops of the experiments that have finished."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from experiments import PROTOCOLS, PUBLISHED_PSNR
from matplotlib.figure import Figure
from PIL import Image
from timing import table

from aa_gaussians.training.recipe import FULL_RUN

Results = dict[Path, dict[str, Any]]  # by the experiment's folder

_CROP = 0.3  # of the image's shorter side


def write_results(out: Path) -> None:
    groups: dict[Path, Results] = defaultdict(dict)
    for file in sorted(out.glob("*/*/*/result.json")):
        groups[file.parents[1]][file.parent] = json.loads(file.read_text())
    sections = []
    for folder, results in groups.items():
        first, protocol = next(iter(results.values())), folder.name
        levels = [level for level in PROTOCOLS[protocol][1] if f"psnr_d{level}" in first]
        stem = f"{folder.parent.name}-{protocol}"
        _plot(results, levels).savefig(out / f"{stem}-zoom.png")
        _crops(results, levels).savefig(out / f"{stem}-crops.png")
        sections += [
            f"## {first['scene']}, {protocol}\n",
            f"{first['steps']:,} steps, {first['views']} test views.\n",
            _table(results, protocol, levels),
            f"![PSNR against zoom]({stem}-zoom.png)\n![Crops]({stem}-crops.png)\n",
        ]
    (out / "results.md").write_text("\n".join(sections))
    print(*sections, sep="\n")


def _table(results: Results, protocol: str, levels: list[int]) -> str:
    rows = []
    for folder, r in results.items():
        published = PUBLISHED_PSNR.get(r["scene"], {}) if r["steps"] == FULL_RUN else {}
        decibels = [
            r["psnr"],
            published.get(f"{protocol}/{folder.name}"),
            *(r[f"psnr_d{level}"] for level in levels),
            statistics.fmean(r[f"plain_d{level}"] for level in levels),
            r[f"limit_d{levels[-1]}"],
            r["wide_d1"],
        ]
        cells = ["" if value is None else f"{value:.2f}" for value in decibels]
        cells += [f"{r[name]:.4f}" if name in r else "" for name in ("ssim", "lpips")]
        frames = " / ".join(f"{1e3 / r[f'fps_d{level}']:.0f}" for level in levels)
        rows.append(
            [folder.name, *cells, f"{r['gaussians']:,}", f"{r['seconds'] / 60:.1f}", frames]
        )
    header = ["", "PSNR", "Published", *(f"1/{level}" for level in levels)]
    header += [
        "One sample a pixel",
        f"Limit at 1/{levels[-1]}",
        "Wide angle at 1/1",
        "SSIM",
        "LPIPS",
    ]
    return table([*header, "Gaussians", "Training (min)", "Frames (ms)"], rows)


def _plot(results: Results, levels: list[int]) -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes, ticks = figure.subplots(), [f"1/{level}" for level in levels]
    for folder, r in results.items():
        scores, plain = ([r[f"{key}_d{level}"] for level in levels] for key in ("psnr", "plain"))
        (line,) = axes.plot(ticks, scores, "o-", label=folder.name)
        if abs(plain[-1] - scores[-1]) > 0.01:
            axes.plot(
                ticks, plain, ":", color=line.get_color(), label=f"{folder.name}, subpixels=1"
            )
    axes.set(xlabel="Size of the image", ylabel="PSNR (dB)")
    axes.legend(fontsize="small")
    return figure


def _crops(results: Results, levels: list[int]) -> Figure:
    """The middle of the first test view: a row for each level, a column for each experiment."""
    columns = [("photo", next(iter(results)), "truth"), *((f.name, f, "image") for f in results)]
    figure = Figure(figsize=(2 * len(columns), 2 * len(levels)), layout="constrained")
    grid = figure.subplots(len(levels), len(columns), squeeze=False)
    for row, level in zip(grid, levels, strict=True):
        for axes, (title, folder, kind) in zip(row, columns, strict=True):
            image = Image.open(folder / f"{kind}_d{level}.png")
            half, x, y = _CROP * min(image.size) / 2, image.width / 2, image.height / 2
            axes.imshow(
                image.crop((x - half, y - half, x + half, y + half)), interpolation="nearest"
            )
            axes.set(xticks=[], yticks=[], title=title if level == levels[0] else "")
        row[0].set_ylabel(f"1/{level}")
    return figure
