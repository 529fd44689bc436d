"""Unpacks the Triton kernels of one release of mamba_ssm into a folder.

mamba_ssm is published only as source, which pip would compile. Its Triton kernels need no build.
"""

import hashlib
import io
import re
import subprocess
import sys
import tarfile
import urllib.request
from pathlib import Path, PurePosixPath

PARTS = ("ops/triton", "utils")


def download(version: str) -> bytes:
    """Asks pip for the link, so that its choice of index holds."""
    command = [sys.executable, "-m", "pip", "index", "versions", "-vv", "mamba_ssm"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    link = re.search(rf"Found link (\S+-{re.escape(version)}\.tar\.gz)(?:#sha256=(\w+))?", listing)
    if link is None:
        raise SystemExit(f"pip finds no mamba_ssm {version}")
    with urllib.request.urlopen(link[1]) as response:
        archive: bytes = response.read()
    if link[2] not in (None, hashlib.sha256(archive).hexdigest()):
        raise SystemExit("the download does not match the index's checksum")
    return archive


def main(version: str, folder: str) -> None:
    with tarfile.open(fileobj=io.BytesIO(download(version))) as archive:
        for member in archive:
            path = PurePosixPath(*PurePosixPath(member.name).parts[1:])
            wanted = any(str(path.parent) == f"mamba_ssm/{part}" for part in PARTS)
            source = archive.extractfile(member) if wanted and path.suffix == ".py" else None
            if source is not None:
                (Path(folder) / path.parent).mkdir(parents=True, exist_ok=True)
                (Path(folder) / path).write_bytes(source.read())
    (Path(folder) / "mamba_ssm/__init__.py").write_text(f'__version__ = "{version}"\n')


if __name__ == "__main__":
    main(*sys.argv[1:])
