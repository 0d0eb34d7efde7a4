"""Installs into a folder those of gpu-requirements.txt that this Python lacks, as far as it can."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path


def main(folder: str) -> None:
    lines = Path(__file__).with_name("gpu-requirements.txt").read_text().splitlines()
    names = [line for line in lines if not line.startswith("#")]
    lacking = [name for name in names if not any(True for _ in metadata.distributions(name=name))]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    # One at a time, so that a package that cannot be had does not take the others with it.
    if failed := [name for name in lacking if subprocess.run([*install, name]).returncode]:
        sys.exit(f"Could not install {', '.join(failed)}; see --wheels in docs/gpu.md")


if __name__ == "__main__":
    main(sys.argv[1])
