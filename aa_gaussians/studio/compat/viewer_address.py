"""Keeps ns-viewer on loopback unless its command line names another address.

ns-viewer replaces the run's viewer config by one of its own, which by default listens to everyone.
Only the command line tells that default from a request.
"""

from __future__ import annotations

from dataclasses import replace

from nerfstudio.configs.base_config import ViewerConfig

from aa_gaussians.studio.compat.config_origin import is_running
from aa_gaussians.studio.compat.typed_words import typed_words

LOOPBACK = "127.0.0.1"
_NS_VIEWER = "nerfstudio.scripts.viewer.run_viewer"


def private_by_default(viewer: ViewerConfig) -> ViewerConfig:
    """The viewer config to keep, of one that is being assigned to a run's config."""
    if not is_running(_NS_VIEWER, "main"):
        return viewer
    asked = "--viewer.websocket-host" in typed_words(_NS_VIEWER)
    if asked or viewer.websocket_host != ViewerConfig.websocket_host:
        return viewer
    return replace(viewer, websocket_host=LOOPBACK)
