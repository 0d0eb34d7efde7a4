"""What `ns-export gaussian-splat` needs of a model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from nerfstudio.models.splatfacto import SplatfactoModel
from torch import Tensor

from aa_gaussians.atomic import replacing
from aa_gaussians.export.guard import check_replaceable
from aa_gaussians.export.portable import baked, drawable, viewer_note
from aa_gaussians.formats.ply import write_rgb_ply
from aa_gaussians.gaussians import SH_C0, Gaussians
from aa_gaussians.studio.compat.ply_export import take_over_ply_export

_LEAST = 1e-7
"""Keeps logarithms finite, as nerfstudio drops a Gaussian that has an infinite value."""


class ExportableModel(SplatfactoModel):
    """A model that nerfstudio takes for splatfacto, whose properties it answers from `scene`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        take_over_ply_export(self)

    def scene(self) -> Gaussians:
        """The Gaussians as they are now, detached, with the method that draws them."""
        raise NotImplementedError

    def write_ply(self, path: Path, rows: Tensor, plain_colours: bool) -> None:
        """Write the Gaussians that `ns-export` has chosen, [N], in the model's coordinates."""
        from aa_gaussians.export.pipeline import export_scene  # every ns-train imports this module

        scene = self.scene().to("cpu")[rows]
        scene = replace(scene, up=scene.up or (0.0, 0.0, 1.0))
        try:
            if not plain_colours:
                export_scene(scene, path)
                return
            check_replaceable(path)
            scene = baked(drawable(scene))
            with replacing(path) as stream:
                write_rgb_ply(scene, stream)
        except (ValueError, OSError) as error:
            raise SystemExit(f"Nothing was exported: {error}") from error
        print(f"Wrote {len(scene):,} Gaussians to {path}")
        if note := viewer_note(scene.method):
            print(note)

    @property
    def means(self) -> Tensor:
        """One NaN among these would make `ns-export` drop every Gaussian."""
        return self.scene().means.nan_to_num()

    @property
    def quats(self) -> Tensor:
        return self.scene().quats

    @property
    def scales(self) -> Tensor:
        return baked(self.scene()).scales.clamp_min(_LEAST**4).log()

    @property
    def opacities(self) -> Tensor:
        return baked(self.scene()).opacities.logit(_LEAST)[:, None]

    @property
    def features_dc(self) -> Tensor:
        return self.scene().sh[:, 0]

    @property
    def features_rest(self) -> Tensor:
        return self.scene().sh[:, 1:]

    @property
    def shs_0(self) -> Tensor:
        return self.features_dc

    @property
    def shs_rest(self) -> Tensor:
        return self.features_rest

    @property
    def colors(self) -> Tensor:
        return SH_C0 * self.features_dc + 0.5
