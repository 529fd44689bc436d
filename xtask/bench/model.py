"""The `model` family: transformers' `generate` on our kernels, and on mamba_ssm's.

Each model runs in a fresh process for each side, with the same seeded weights. The kernels of both
sides are compiled beforehand, so a timed process finds them in Triton's or the driver's cache.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

FAMILY = "model"
MODELS = ("Mamba2-2.7B", "Nemotron-H 8B")
SIDES = ("ours", "peer")
# Rounding grows over many layers of random weights. Unrelated logits differ by about 1.4.
LOGIT_TOLERANCE = 0.5

Result = dict[str, Any]


def run_process(peers: Path, model: str, side: str, size: str) -> Result:
    """Only the peer's process can import the peers, as transformers imports any that it finds."""
    paths = [str(peers) if side == "peer" else "", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, str(Path(__file__).with_name("model_process.py")), model, side, size]
    started_at = time.time()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    result: Result = json.loads(done.stdout.splitlines()[-1])
    for since, at in (("its start", started_at), ("its weights", result["loaded_at"])):
        case = f"first token of a fresh process, from {since}"
        result["cases"][case] = (result["first_token_at"] - at, None)
    return result


def compile_kernels(peers: Path, models: list[str]) -> None:
    def compile_one(model: str, side: str) -> None:
        result = run_process(peers, model, side, "short")
        seconds = result["first_token_at"] - result["loaded_at"]
        print(f"{model}, {side}: the first token of the run that compiles took {seconds:.1f} s")

    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(compile_one, model, side) for model in models for side in SIDES]:
            job.result()


def describe(seconds: float, tokens: int | None) -> str:
    return f"{seconds:.2f} s" if tokens is None else f"{tokens / seconds:,.1f} tokens/s"


def compare(model: str, ours: Result, peer: Result) -> list[Result]:
    difference = math.dist(ours["logits"], peer["logits"]) / math.hypot(*peer["logits"])
    print(f"{model} against {peer['kernels']}; the logits differ by {difference:.1%}")
    rows = []
    for case, (ours_s, tokens) in ours["cases"].items():
        peer_s, _ = peer["cases"][case]
        both = f"{describe(ours_s, tokens):>20} {describe(peer_s, tokens):>20}"
        print(f"  {case:<50} {both} {peer_s / ours_s:6.2f}x", flush=True)
        row = {"family": FAMILY, "case": f"{model}, {case}", "peer": peer["kernels"]}
        rows.append(row | {"ours_us": 1e6 * ours_s, "peer_us": 1e6 * peer_s, "floor_us": None})
    if not difference < LOGIT_TOLERANCE:
        raise SystemExit(f"the two sides do not compute the same {model}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder of mamba_ssm and causal_conv1d")
    parser.add_argument("filters", nargs="*", help="runs only models that contain one of these")
    parser.add_argument("--json", type=Path, help="also writes the rows to this file")
    parser.add_argument("--only", choices=("compile", "measure"), help="runs one of the two steps")
    arguments = parser.parse_intermixed_args()
    filters = arguments.filters or [FAMILY]
    models = [model for model in MODELS if any(text in f"{FAMILY} {model}" for text in filters)]

    if arguments.only != "measure":
        compile_kernels(arguments.peers, models)
    rows: list[Result] = []
    for model in models if arguments.only != "compile" else ():
        ours, peer = (run_process(arguments.peers, model, side, "whole") for side in SIDES)
        rows += compare(model, ours, peer)
        if arguments.json is not None:
            arguments.json.write_text(json.dumps({"gpu": ours["gpu"], "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
