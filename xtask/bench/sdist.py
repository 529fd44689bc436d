"""Downloads a peer that is published only as source, which pip would compile."""

import hashlib
import io
import re
import subprocess
import sys
import tarfile
import urllib.request
from collections.abc import Collection
from pathlib import Path, PurePosixPath


def download(package: str, version: str) -> bytes:
    """Asks pip for the link, so that its choice of index holds."""
    command = [sys.executable, "-m", "pip", "index", "versions", "-vv", package]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    link = re.search(rf"Found link (\S+-{re.escape(version)}\.tar\.gz)(?:#sha256=(\w+))?", listing)
    if link is None:
        raise SystemExit(f"pip finds no {package} {version}")
    with urllib.request.urlopen(link[1]) as response:
        archive: bytes = response.read()
    if link[2] not in (None, hashlib.sha256(archive).hexdigest()):
        raise SystemExit("the download does not match the index's checksum")
    return archive


def unpack(package: str, version: str, parts: Collection[str], folder: Path) -> None:
    """Puts the files that lie directly in the release's folders `parts` under `folder`."""
    with tarfile.open(fileobj=io.BytesIO(download(package, version))) as archive:
        for member in archive:
            path = PurePosixPath(*PurePosixPath(member.name).parts[1:])
            source = archive.extractfile(member) if str(path.parent) in parts else None
            if source is not None:
                (folder / path.parent).mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(source.read())


if __name__ == "__main__":
    name, release, destination = sys.argv[1:]
    unpack(name, release, (name,), Path(destination))
