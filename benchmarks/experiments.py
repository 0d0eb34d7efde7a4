"""The papers' protocols, methods, baselines and ablations, as flags for ns-train."""

from __future__ import annotations

from dataclasses import dataclass

_LEVELS = (1, 2, 4, 8)

PROTOCOLS = {
    # name: (levels to train on, levels to score)
    "st": ((1,), _LEVELS),
    "mt": (_LEVELS, _LEVELS),
    "zoom-in": ((8,), _LEVELS),
    "both-ways": ((4,), (*_LEVELS, 16)),
    "super-resolution": ((2,), (1,)),
}

_MIP, _ANALYTIC, _AAA = "mip-splatting", "analytic-splatting", "aaa-gaussians"
_CLASSIC = "render-method=classic"
_OURS = {"mip": _MIP, "analytic": _ANALYTIC, "aaa": _AAA}
_AS_PUBLISHED = {
    # name: (command, flags of the model)
    **{f"{name}-paper": (command,) for name, command in _OURS.items()},
    "3dgs": (_MIP, _CLASSIC),
    "3dgs-no-dilation": (_MIP, _CLASSIC, "filter-2d=0"),
    "3dgs-ewa": (_MIP, "filter-2d=0.3", "filter-3d=False"),
    "3dgs-supersampled": (_MIP, _CLASSIC, "train-subpixels=2"),
    "3dgs-mcmc": (_MIP, _CLASSIC, "strategy=mcmc"),
    "mip-no-3d-filter": (_MIP, "filter-3d=False"),
    "mip-no-2d-filter": (_MIP, "filter-2d=0"),
    "analytic-3d-filter": (_ANALYTIC, "filter-3d=True"),
    "aaa-no-sort": (_AAA, "sort-per-pixel=False"),
    "aaa-no-filter": (_AAA, "filter-3d=False"),
    "aaa-no-3d": (_AAA, "evaluate-3d=False"),
    "aaa-no-culling": (_AAA, "culling=False"),
}
VARIANTS = [*_OURS, *_AS_PUBLISHED]

PUBLISHED_PSNR = {
    # The mean over four levels, from the Mip-Splatting paper.
    "lego": {"st/3dgs": 25.36, "st/mip-paper": 32.76, "mt/3dgs": 29.44, "mt/mip-paper": 35.07},
    "mic": {"st/3dgs": 24.39, "st/mip-paper": 31.66, "mt/3dgs": 31.17, "mt/mip-paper": 37.68},
}


@dataclass(frozen=True)
class Experiment:
    protocol: str
    variant: str

    def __str__(self) -> str:
        return f"{self.protocol}/{self.variant}"

    def arguments(self) -> list[str]:
        """For ns-train: the command and its flags."""
        command, *flags = _AS_PUBLISHED.get(self.variant) or (_OURS[self.variant],)
        words = [command, "--pipeline.as-published", str(self.variant in _AS_PUBLISHED)]
        for name, levels in zip(("train", "eval"), PROTOCOLS[self.protocol], strict=True):
            words += [f"--pipeline.datamanager.{name}-downscales", *map(str, levels)]
        return words + [word for flag in flags for word in f"--pipeline.model.{flag}".split("=")]


ALL = [Experiment(protocol, variant) for protocol in PROTOCOLS for variant in VARIANTS]
