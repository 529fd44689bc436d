"""Groups of several processes. Importing PyTorch is slow, so one job runs all of `ranks`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import NO_GPU
from ranks.job import checks

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]


def run(command, device):
    """Returns a job's exit status and output. A job that hangs is told to end its ranks."""
    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **output) as job:
        try:
            printed, _ = job.communicate(timeout=300)
        except subprocess.TimeoutExpired:
            job.terminate()
            printed, _ = job.communicate()
    return job.returncode, printed


@pytest.fixture(scope="module", params=DEVICES)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    status, printed = run([*TORCHRUN, "-m", "ranks", request.param, folder], request.param)
    lines = [line for file in folder.iterdir() for line in file.read_text().splitlines()]
    return status, printed, [json.loads(line) for line in lines]


@pytest.mark.parametrize("name", checks())
def test_on_two_ranks(job, name):
    _, printed, results = job
    outcomes = [(outcome, text) for check, outcome, text, _ in results if check == name]
    if failures := [text for outcome, text in outcomes if outcome == "failed"]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert len(outcomes) == 2, printed
    if outcomes[0][0] == "skipped":
        pytest.skip(outcomes[0][1])


def test_the_job_exits_cleanly(job):
    status, printed, _ = job
    assert status == 0 and "Traceback" not in printed, printed


@pytest.mark.parametrize("device", DEVICES)
def test_the_example(device):
    status, printed = run([*TORCHRUN, HERE.parents[1] / "examples/tensor_parallel.py"], device)
    assert status == 0, printed
    assert len(re.findall(f"of 2 on {device}.*? matches the whole layer", printed)) == 2


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="Open MPI's mpirun is not installed")
@pytest.mark.parametrize("device", DEVICES)
def test_a_subgroup_under_mpirun(device, tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "3"]
    program = [sys.executable, "-m", "ranks.under_mpirun", device, tmp_path / "meeting"]
    status, printed = run([*mpirun, *program], device)
    assert status == 0 and "Traceback" not in printed, printed
    assert "must be a process group with this rank in it" in printed
    assert "rank 2 is 1 of 2, and has [101.0]" in printed
