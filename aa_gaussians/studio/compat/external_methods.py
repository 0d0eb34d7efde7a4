"""Takes over a second off the start of every nerfstudio command.

After it has loaded the plugins, nerfstudio lists some thirty methods that it can offer to install.
Each of them calls `inspect.stack()`, which searches all loaded modules, only to learn that it is
being listed and not chosen. The same question is answered here from the frames alone.
"""

from __future__ import annotations

from typing import Any

from nerfstudio.configs import external_methods

from aa_gaussians.studio.compat.config_origin import is_running


def list_external_methods_quickly() -> None:
    """If nerfstudio changes here, this does nothing: all that can be lost is the second."""
    offer = getattr(external_methods, "ExternalMethodDummyTrainerConfig", None)
    if offer is None or not hasattr(offer, "__post_init__"):
        return
    offer_to_install = offer.__post_init__

    def unless_listed(config: Any) -> None:
        if not is_running(external_methods.__name__, "get_external_methods"):
            offer_to_install(config)

    offer.__post_init__ = unless_listed
