"""Run random programs at changing sizes, and compare each with eager.

A program that backend="aot_eager" gets wrong too is torch's fault, and is left out of the count.
"""

import argparse
import gc
import logging
import math
import os
import sys
import tempfile
import time
import warnings
from collections import Counter

import torch

import dynaxla
from tests.fuzz.compare import check
from tests.fuzz.generate import generate
from tests.fuzz.shrink import shrink


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def judge(seed, shrinks, device):
    """The verdict, and what there is to say about it."""
    case = generate(seed)
    on_device = (check(case, backend, device) for backend in (None, "dynaxla"))
    if not (found := next(filter(None, on_device), "") if device else check(case)):
        return "agrees", ""
    if in_torch := check(case, "aot_eager"):
        return "left out", f": aot_eager too: {in_torch.splitlines()[0][:110]}"
    if shrinks and not device:
        case, found = shrink(case, found)
    return "DISAGREES", f": {found}\n{case}"


def sweep(seeds, shrinks, seconds, device):
    deadline, verdicts = time.monotonic() + seconds, Counter()
    for seed in seeds:
        if time.monotonic() > deadline:
            print(f"out of time before seed {seed}")
            break
        verdict, detail = judge(seed, shrinks, device)
        verdicts[verdict] += 1
        print(f"seed {seed} {verdict}{detail}", flush=True)
        if seed == seeds[0]:
            # All is imported by now, and the collector need not walk it again and again.
            gc.freeze()
    return verdicts


def main():
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default="0:50", metavar="FIRST[:END]")
    parser.add_argument("--shrink", action="store_true", help="cut each disagreement down")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no seed after this")
    parser.add_argument("--device", help="on dynaxla.device(DEVICE): op by op, and then compiled")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DYNAXLA_CACHE_DIR"] = f"{folder}/dynaxla"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/torch"
        # The tensors are tiny, and idle threads spin.
        torch.set_num_threads(1)
        # No two programs are alike, so filling this cache costs more than it saves.
        torch._dynamo.config.fake_tensor_cache_enabled = False
        device = arguments.device and dynaxla.device(arguments.device)
        verdicts = sweep(arguments.seeds, arguments.shrink, arguments.seconds, device)
    agree, disagree, stats = verdicts["agrees"], verdicts["DISAGREES"], dynaxla.stats()
    print(f"{stats.executions} runs of XLA segments; in ATen: {stats.fallback_ops or 'nothing'}")
    print(f"{agree} of {agree + disagree} agree; {verdicts['left out']} left out")
    return int(disagree > 0)


if __name__ == "__main__":
    sys.exit(main())
