"""Finds the published sources of a peer, for the tests that only read them.

`cargo xtask tools` fetches them into a folder that is not on the path. If it were, transformers and
vLLM would take those peers for installed, and try to run their kernels.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest


def read(package, file):
    """Returns a file's text, or skips the test if the package is neither fetched nor installed."""
    fetched = os.environ.get("WARPWELD_PEER_SOURCES")
    spec = PathFinder.find_spec(package, [fetched, *sys.path] if fetched else None)
    if spec is None:
        pytest.skip(f"needs the sources of {package}; run `cargo xtask tools`")
    return (Path(spec.origin).parent / file).read_text()
