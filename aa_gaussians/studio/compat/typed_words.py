"""What the user typed after one of nerfstudio's commands.

The parsed config does not tell a flag that was left out from one that was given its default value.
A resumed run must keep its own value for the first, and use the second.
"""

from __future__ import annotations

import sys

from aa_gaussians.studio.compat.config_origin import is_running


def typed_words(script: str) -> set[str]:
    """Spelt with hyphens. Empty unless that module is running as a command."""
    if not is_running(script, "entrypoint"):
        return set()
    return {word.partition("=")[0].replace("_", "-") for word in sys.argv[1:]}
