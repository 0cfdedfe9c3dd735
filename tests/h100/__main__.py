"""Compile every rule and the benchmark's models for an H100. It needs the plugin, but no GPU."""

import sys

import click
import torch

import dynaxla
from benchmarks import models, workloads
from dynaxla.compat import cuda_plugin
from tests.h100 import rules, samples

_TOKENS, _IMAGES = (2, 128), (2,)
MODELS = {
    "bert": (models.bert, workloads.masked_tokens, _TOKENS),
    "minilm": (models.minilm, workloads.masked_tokens, _TOKENS),
    "llama": (models.llama, workloads.tokens, _TOKENS),
    "vit": (models.vit_s, workloads.images, _IMAGES),
    "resnet50": (models.resnet50, workloads.images, _IMAGES),
    "mobilenetv2": (models.mobilenetv2, workloads.images, _IMAGES),
    "convnext": (models.convnext_t, workloads.images, _IMAGES),
    "gpt2-training": (models.small_gpt2, workloads.labelled_tokens, _TOKENS),
    "resnet18-training": (models.resnet18, workloads.labelled_images, _IMAGES),
}


def check_rules(dtype):
    outcome = rules.check(samples.gather(dtype))
    states = rules.by_state(outcome)
    counts = ", ".join(f"{len(names)} {state}" for state, names in states.items())
    print(f"rules, {dtype}: {counts}", flush=True)
    for state, reasons in (("fell back", outcome.fallbacks), ("failed", outcome.failures)):
        for name in states[state]:
            print(f"  {state}: {name}: {reasons[name]}")
    if dtype is not torch.float32:
        return not states["failed"]
    for name, error in outcome.failures.items():
        if name not in states["failed"]:
            print(f"  failed: {name}: {error}")
    for name in states["without a sample"]:
        print(f"  add a call to rare_calls.py: {name} {outcome.untraced.get(name, '')}")
    return not outcome.failures and not states["without a sample"]


def _shorten(model):
    """Keep the first of each run of like layers."""
    for name, layers in list(model.named_modules()):
        is_run = isinstance(layers, torch.nn.ModuleList) or name.endswith(".layers")
        if (
            is_run
            and not name.endswith(("stages", "downsampling_layer"))
            and "mobilenet" not in name
        ):
            del layers[1:]


def check_model(name, dtype, short):
    make_model, make_inputs, size = MODELS[name]
    trains = name.endswith("training")
    model = make_model().to(dtype).train(trains)
    if short:
        _shorten(model)
    inputs = {k: x.to(dtype) if x.is_floating_point() else x for k, x in make_inputs(*size).items()}

    def step():
        model(**inputs).loss.backward()

    with torch.set_grad_enabled(trains):
        report = (
            dynaxla.preview("cuda", step) if trains else dynaxla.preview("cuda", model, **inputs)
        )
    peak = max(memory.total for memory in report.memory.values()) >> 20
    print(f"{name}, {dtype}: {len(report.memory)} modules compiled, at most {peak} MiB", flush=True)
    for fallback in report.fallbacks:
        print(f"  fell back: {fallback.op}: {fallback.reason}")
    return not report.fallbacks


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["rules", *MODELS]))
@click.option("--dtype", "dtypes", multiple=True, default=["float32", "bfloat16"])
@click.option("--short", is_flag=True, help="Keep one layer of each kind.")
def main(parts, dtypes, short):
    if not cuda_plugin.installed():
        raise click.ClickException("JAX's CUDA plugin is not installed; run `make check-cuda`")
    passed = [
        check_rules(dtype) if part == "rules" else check_model(part, dtype, short)
        for dtype in [getattr(torch, name) for name in dtypes]
        for part in parts or ["rules", *MODELS]
        if part == "rules" or dtype.is_floating_point
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
