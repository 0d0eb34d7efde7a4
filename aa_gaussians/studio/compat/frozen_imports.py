"""Keeps the garbage collector away from nerfstudio's imports.

By the time it loads its plugins, nerfstudio has imported a million objects that live as long as the
process. The garbage collector would walk them all, again and again. Whatever is made later is
collected as usual.
"""

from __future__ import annotations

import atexit
import gc

from aa_gaussians.studio.compat.config_origin import is_running


def freeze_imports() -> None:
    """Only as nerfstudio loads its plugins. If it changes there, only time is lost."""
    if is_running("nerfstudio.plugins.registry", "discover_methods"):
        gc.freeze()
        atexit.register(gc.unfreeze)  # or triton ends with a long report of leaked objects
