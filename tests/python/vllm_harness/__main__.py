"""Fetches vLLM, and runs its kernel tests on warpweld: on the GPU, or else on the simulator."""

import argparse
import os
import sys
from pathlib import Path

from . import sources


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m vllm_harness", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="holds vLLM; once it does, no network is needed")
    parser.add_argument("--fetch-only", action="store_true", help="runs no tests")
    parser.epilog = "Further arguments go to pytest, such as `-n 8` or `-k conv1d`."
    options, for_pytest = parser.parse_known_args()
    folder = options.folder.resolve()
    sources.fetch(folder)
    if options.fetch_only:
        return
    os.environ[sources.VARIABLE] = str(folder)
    sdist = folder / "sdist"
    settings = f"-p {__package__}.plugin -p no:cacheprovider --noconftest --import-mode=importlib"
    output = "--quiet --tb=short -rN --disable-warnings"
    suites = [str(sdist / suite) for suite in sources.SUITES]
    arguments = [
        "-c",
        os.devnull,
        f"--rootdir={sdist}",
        *settings.split(),
        *output.split(),
        *suites,
    ]
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *arguments, *for_pytest])


main()
