"""Builds one release of causal_conv1d into a folder, for this PyTorch and this machine's GPU.

The package's own build takes many minutes, because it compiles the backward passes too, and for
every architecture. This one has the same sources and optimisation flags.
"""

import shutil
import sys
from pathlib import Path

import sdist
from torch.utils import cpp_extension

NAME = "causal_conv1d_cuda"
SOURCES = ("causal_conv1d.cpp", "causal_conv1d_fwd.cu", "causal_conv1d_update.cu")
NVCC_FLAGS = [
    "-O3",
    "--use_fast_math",
    "--expt-extended-lambda",
    *(
        f"-U__CUDA_NO_{half}_{feature}__"
        for half in ("HALF", "BFLOAT16", "BFLOAT162")
        for feature in ("OPERATORS", "CONVERSIONS")
    ),
]
# The bindings name the backward passes, so those need a definition.
FORWARD_ONLY = """
#include <cuda_runtime_api.h>
#include <stdexcept>
struct ConvParamsBwd;
#define LEAVE_OUT(name) template <typename, typename> void name(ConvParamsBwd &, cudaStream_t) { \\
    throw std::runtime_error("the backward passes were not built"); }
LEAVE_OUT(causal_conv1d_bwd_cuda)
LEAVE_OUT(causal_conv1d_channellast_bwd_cuda)
"""


def main(version: str, folder: Path) -> None:
    release = folder / f"causal_conv1d-{version}"
    sources = release / "csrc"
    if not sources.exists():
        sdist.unpack("causal_conv1d", version, ("causal_conv1d", "csrc"), release)
    header, library = sources / "forward_only.h", sources / f"{NAME}.so"
    if not library.exists():
        header.write_text(FORWARD_ONLY)
        cpp_extension.load(
            NAME,
            [str(sources / name) for name in SOURCES],
            extra_cflags=["-O3", "-include", str(header)],
            extra_cuda_cflags=NVCC_FLAGS,
            build_directory=str(sources),
        )
    shutil.copy(library, folder)
    shutil.copytree(release / "causal_conv1d", folder / "causal_conv1d", dirs_exist_ok=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
