"""Takes about two seconds off every nerfstudio command, most of it as the process ends.

By the time it loads its plugins, nerfstudio has imported a million objects that live as long as the
process. The garbage collector would walk them all, again and again, and then take them apart at
exit. Whatever is made later is collected as usual.
"""

from __future__ import annotations

import gc

from aa_gaussians.studio.compat.config_origin import is_running


def freeze_imports() -> None:
    """Only as nerfstudio loads its plugins. If it changes there, only the seconds are lost."""
    if is_running("nerfstudio.plugins.registry", "discover_methods"):
        gc.freeze()
