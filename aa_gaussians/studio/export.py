"""Makes the stock `ns-export gaussian-splat` write our PLY."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path
from typing import Any

from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.models.splatfacto import SplatfactoModel
from torch import Tensor

from aa_gaussians.export.portable import portable, viewer_note
from aa_gaussians.formats import save
from aa_gaussians.formats.common import up_comments
from aa_gaussians.formats.files import replacing
from aa_gaussians.formats.ply import write_rgb_ply
from aa_gaussians.gaussians import SH_C0, Gaussians
from aa_gaussians.viewing.frames import inside_box

_Z_UP = up_comments([0.0, 0.0, 1.0])


class ExportableModel(SplatfactoModel):
    """A model that nerfstudio takes for splatfacto, whose properties it answers from `scene`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _wrap_ply_writer()

    def scene(self) -> Gaussians:
        """The Gaussians as they are now, detached, with the method that draws them."""
        raise NotImplementedError

    def _filtered(self) -> Gaussians:
        scene = self.scene()
        return scene.baked() if scene.method and scene.method.smooths else scene

    @property
    def means(self) -> Tensor:
        return self.scene().means

    @property
    def quats(self) -> Tensor:
        return self.scene().quats

    @property
    def scales(self) -> Tensor:
        return self._filtered().scales.log()

    @property
    def opacities(self) -> Tensor:
        return self._filtered().opacities.logit()[:, None]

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
        """Empty. Only ns-export reads this, to gather columns that our writer does not use."""
        return self.features_rest[:, :0]

    @property
    def colors(self) -> Tensor:
        return SH_C0 * self.features_dc + 0.5


def _wrap_ply_writer() -> None:
    """Replace `ExportGaussianSplat.write_ply` for our models, where that command is running.

    It has no hook for a header comment or another column, takes 35 s a million Gaussians, and
    drops them all if one mean is NaN. It is given neither the model nor the options, so the
    wrapper takes both from its caller. Other models still get the stock writer.
    """
    for name in ("nerfstudio.scripts.exporter", "__main__"):
        exporter = getattr(sys.modules.get(name), "ExportGaussianSplat", None)
        if exporter is not None and not isinstance(exporter.write_ply, _PlyWriter):
            exporter.write_ply = _PlyWriter(exporter.write_ply)


class _PlyWriter:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __call__(self, filename: str, count: int, map_to_tensors: Any) -> None:
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals if frame and frame.f_back else {}
        model, options = caller.get("model"), caller.get("self")
        if not isinstance(model, ExportableModel) or options is None:
            self._stock(filename, count, map_to_tensors)
            return
        scene, path = model.scene(), Path(filename)
        box = (options.obb_center, options.obb_rotation, options.obb_scale)
        if None not in box:
            crop = OrientedBox.from_params(*box)
            scene = scene[inside_box(scene, crop.R, crop.T, crop.S)]
        try:
            scene = portable(scene)
            if options.ply_color_mode == "rgb":
                with replacing(path) as stream:
                    write_rgb_ply(scene.to("cpu"), stream, _Z_UP)
            else:
                save(scene, path, _Z_UP)
        except (ValueError, OSError) as error:
            raise SystemExit(f"Nothing was exported: {error}") from error
        print(f"Wrote {len(scene):,} Gaussians to {path}")
        if note := viewer_note(scene.method):
            print(note)
