"""Unpacks the Triton kernels of one release of mamba_ssm into a folder. They need no build."""

import sys
from pathlib import Path

import sdist

PARTS = ("mamba_ssm/ops/triton", "mamba_ssm/utils")


def main(version: str, folder: str) -> None:
    sdist.unpack("mamba_ssm", version, PARTS, Path(folder))
    (Path(folder) / "mamba_ssm/__init__.py").write_text(f'__version__ = "{version}"\n')


if __name__ == "__main__":
    main(*sys.argv[1:])
