"""Serve requests of many lengths: from a cold server to one that never stalls."""

import argparse
import random
import time

import torch
from transformers import BertConfig, BertModel

import dynaxla


def serve(title, compiled, model, lengths):
    """Answer the requests, and say how they fared."""
    before, slowest, worst = dynaxla.stats(), 0.0, 0.0
    for length in lengths:
        tokens = torch.randint(model.config.vocab_size, (1, length))
        start = time.perf_counter()
        states = compiled(tokens).last_hidden_state
        slowest = max(slowest, time.perf_counter() - start)
        worst = max(worst, (states - model(tokens).last_hidden_state).abs().max().item())
    dynaxla.wait()
    after = dynaxla.stats()
    graphs, compiles, loads, in_aten = (
        after[name] - before[name]
        for name in ("graphs", "xla_compiles", "disk_hits", "served_in_aten")
    )
    print(
        f"{title}: slowest request {slowest:.2f} s; {graphs} graphs traced, "
        f"{compiles} executables compiled, {loads} loaded, {in_aten} requests in ATen"
    )
    return worst


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--longest", type=int, default=256, help="at most 512")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--buckets", type=int, nargs="+", help="default: chosen by cost")
    args = parser.parse_args()

    config = BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=args.layers)
    model = BertModel(config).eval()
    lengths = random.Random(0).choices(range(1, args.longest + 1), k=args.requests)
    buckets = {"buckets": {"input_ids[1]": args.buckets}} if args.buckets else {}

    def start_server(**options):
        """As a new process would start."""
        torch.compiler.reset()
        return torch.compile(model, backend="dynaxla", options=buckets | options)

    # 1. Each new bucket stalls a request for as long as XLA compiles.
    differences = [serve("cold", start_server(cache=False), model, lengths)]

    # 2. XLA stalls none, but Dynamo still does, once for each graph that it traces.
    differences.append(serve("background", start_server(compile="background"), model, lengths))

    # 3. All is compiled before the first request, or loaded from what step 2 left on disk.
    # The background stays on, for a request outside the range.
    compiled = start_server(compile="background")
    dynaxla.warmup(
        lambda length: compiled(torch.ones(1, length, dtype=torch.long)), length=(1, args.longest)
    )
    differences.append(serve("warmed up", compiled, model, lengths))

    print(f"Largest difference from eager: {max(differences):.1e}")


if __name__ == "__main__":
    main()
