"""vLLM's tensor parallelism on two ranks. Importing vLLM is slow, so one job runs all checks."""

import os
import subprocess
import sys

from vllm_harness import environment

environment.require()

CHECKS = ["eager all_reduce", "eager fused_operator", "eager model", "compiled compiled_model"]
GRAPHS = ["eager cuda_graph", "compiled cuda_graph"]


def test_on_two_ranks(device, tmp_path):
    environment.require_platform(device)
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "VLLM_CACHE_ROOT": str(tmp_path)}
    command = [sys.executable, "-m", "vllm_harness.rank", device, tmp_path]
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            own = os.environ | variables | {"RANK": str(rank), "LOCAL_RANK": "0"}
            with log.open("w") as file:
                ranks.append(subprocess.Popen(command, env=own, stdout=file, stderr=file))
        statuses = [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
        printed = [log.read_text() for log in logs]
        print(*printed, sep="\n")
    assert statuses == [0, 0]
    for check in CHECKS + GRAPHS * (device == "cuda"):
        assert all(f"passed: {check}\n" in text for text in printed)
