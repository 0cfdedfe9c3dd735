"""The rows of the benchmark.

A builder takes the function that compiles, and returns the callable with the arguments of each
call. To profile one row::

    run, calls = WORKLOADS["bert"].build(lambda f: torch.compile(f, backend="dynaxla"))
    run(*calls[0])
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import decoding, llamacpp, models

Builder = Callable[[Callable], tuple[Callable, list[tuple]]]
NEW_TOKENS = 32


@dataclass(frozen=True)
class Engine:
    """A peer that does not run the row's module, but a copy of its weights."""

    build: Builder
    reference: Builder
    """The module with that copy's rounding, which eager runs to check the engine."""
    tolerance: float


@dataclass(frozen=True)
class Workload:
    group: str
    title: str
    build: Builder
    backends: tuple[str, ...] = ("eager", "inductor", "dynaxla")
    variants: dict[str, Builder] = field(default_factory=dict)
    """Other models, which dynaxla runs beside the row's own."""
    tolerance: float = 1e-3
    """For the norm of the difference from eager, over the norm of eager's output."""
    variant_tolerance: float | None = None
    engines: dict[str, Engine] = field(default_factory=dict)
    arithmetic: str = "f32"
    """The format of its products, which says what peak their rate is a share of."""
    tokens: int = 0
    """Generated per call."""
    warm_start: bool = False
    """Also time the first call of a second process, which finds the caches of the first."""
    first_call_only: bool = False
    primed: bool = False
    """Compile another function first, so that the first call holds no one-time set-up."""
    on_request: bool = False


def tokens(batch, length):
    return {"input_ids": torch.randint(1000, 30000, (batch, length))}


def masked_tokens(batch, length):
    return tokens(batch, length) | {"attention_mask": torch.ones(batch, length, dtype=torch.long)}


def labelled_tokens(batch, length):
    inputs = tokens(batch, length)
    return inputs | {"labels": inputs["input_ids"].clone()}


def images(batch):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def labelled_images(batch):
    return images(batch) | {"labels": torch.randint(1000, (batch,))}


def noisy_images(batch):
    return {"sample": torch.randn(batch, 3, 64, 64), "timestep": torch.randint(1000, (batch,))}


def inference(make_model, make_inputs, *sizes, dtype=torch.float32) -> Builder:
    def build(compile_):
        model = compile_(make_model().eval().to(dtype))

        @torch.no_grad()
        def run(inputs):
            return model(**inputs)[0]

        return run, [(make_inputs(*size),) for size in sizes]

    return build


def training(make_model, make_inputs, size, *, optimize=False) -> Builder:
    def build(compile_):
        model = make_model().train()
        forward, parameters = compile_(model), list(model.parameters())
        step = compile_(torch.optim.AdamW(parameters, lr=1e-4).step) if optimize else None

        def run(inputs):
            for parameter in parameters:
                parameter.grad = None
            loss = forward(**inputs).loss
            loss.backward()
            if step:
                step()
            gradients = [parameter.grad for parameter in parameters]
            return loss.detach(), gradients, parameters if step else []

        return run, [(make_inputs(*size),)]

    return build


def autocast_training(compile_):
    model = torch.nn.Sequential(
        torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)
    )
    forward = compile_(model)

    def run(x):
        with torch.autocast("cpu"):
            loss = forward(x).float().square().mean()
        return list(torch.autograd.grad(loss, list(model.parameters())))

    return run, [(torch.randn(256, 512),)]


def function(fn, *shapes) -> Builder:
    return lambda compile_: (compile_(fn), [tuple(torch.randn(shape) for shape in shapes)])


def product(rows, inner, outputs, dtype) -> Builder:
    """With the weight as a linear layer stores it."""

    def build(compile_):
        x, weight = (
            (torch.randn(n, inner) * 20).clamp(-127, 127).to(dtype) for n in (rows, outputs)
        )
        multiply = torch._int_mm if dtype == torch.int8 else torch.mm
        return compile_(lambda x, weight: multiply(x, weight.T)), [(x, weight)]

    return build


def causal_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def pointwise_chain(x, y):
    return F.gelu(x * y + 0.5, approximate="tanh") * torch.sigmoid(y) + x


def softmax(x):
    return x.softmax(-1)


def three_ops(x, y):
    return torch.relu(x * y + 1)


_STREAM = [(1, length) for length in random.Random(0).choices(range(2, 513), k=200)]
_EVERY_EIGHTH = random.Random(0).sample(sorted(_STREAM)[4::8], 25)
_BUCKETS_AND_EXACT = ("dynaxla", "dynaxla-exact")
# Rounding moves a few activations across ReLU's kink, and batch norm spreads that everywhere.
_CONVNET_GRADIENTS = 5e-2

# bfloat16 has eight bits, and thirty layers round at every op.
_BFLOAT16_LOGITS = 5e-2
_AGAINST_EAGER = ("eager", "dynaxla")
_AGAINST_BOTH_FORMATS = ("eager", "eager-channels-last", "dynaxla")
_CACHES = {"growing": "dynamic", "static": "static"}
_DYNAMIC_INT8 = "Int8DynamicActivationInt8WeightConfig"
_SMOLLM2_TOKENS = {"prompt": 128, "new_tokens": 64}
_smollm2 = partial(decoding.generating, **_SMOLLM2_TOKENS, exact=False)
_smollm2_bf16 = partial(models.smollm2, torch.bfloat16)
_smollm2_int8 = partial(models.quantized, models.smollm2, "Int8WeightOnlyConfig")
_model = partial(Workload, warm_start=True)


def _llama_cpp(*kinds: str) -> dict[str, Engine]:
    return {
        f"llama.cpp {kind}": Engine(
            llamacpp.generating(kind, **_SMOLLM2_TOKENS),
            _smollm2(lambda kind=kind: llamacpp.rounded(models.smollm2(), kind), "dynamic"),
            _BFLOAT16_LOGITS,
        )
        for kind in kinds
    }


WORKLOADS: dict[str, Workload] = {
    "bert": _model(
        "transformers", "BERT, 6 layers, 4x128", inference(models.bert, masked_tokens, (4, 128))
    ),
    "minilm": _model(
        "transformers", "MiniLM-sized BERT, 1x32", inference(models.minilm, masked_tokens, (1, 32))
    ),
    "gpt2": _model(
        "transformers",
        "GPT-2, 6 layers, 1x512",
        inference(partial(models.gpt2, n_layer=6), tokens, (1, 512)),
    ),
    "llama": _model(
        "transformers", "Llama, 8 layers, 2x256", inference(models.llama, tokens, (2, 256))
    ),
    "vit": _model("transformers", "ViT-S/16, batch 4", inference(models.vit_s, images, (4,))),
    "resnet50": _model("convnets", "ResNet-50, batch 4", inference(models.resnet50, images, (4,))),
    "mobilenetv2": _model(
        "convnets", "MobileNetV2, batch 4", inference(models.mobilenetv2, images, (4,))
    ),
    "convnext": Workload(
        "convnets", "ConvNeXt-T, batch 4", inference(models.convnext_t, images, (4,))
    ),
    "gpt-train": _model(
        "training",
        "GPT-2 forward and backward, 8x128",
        training(models.small_gpt2, labelled_tokens, (8, 128)),
    ),
    "gpt-adamw": Workload(
        "training",
        "GPT-2 step with compiled AdamW, 8x128",
        training(models.small_gpt2, labelled_tokens, (8, 128), optimize=True),
    ),
    "resnet18-train": Workload(
        "training",
        "ResNet-18 forward and backward, batch 4",
        training(models.resnet18, labelled_images, (4,)),
        _AGAINST_BOTH_FORMATS,
        tolerance=_CONVNET_GRADIENTS,
    ),
    "mobilenetv2-train": Workload(
        "training",
        "MobileNetV2 forward and backward, batch 4",
        training(models.mobilenetv2, labelled_images, (4,)),
        _AGAINST_BOTH_FORMATS,
        tolerance=_CONVNET_GRADIENTS,
    ),
    **{
        f"decode-{kind}": Workload(
            "decoding",
            f"distilgpt2, {NEW_TOKENS} tokens, {kind} cache",
            decoding.generating(models.distilgpt2, cache, 16, NEW_TOKENS),
            tolerance=0,
            tokens=NEW_TOKENS,
        )
        for kind, cache in _CACHES.items()
    },
    **{
        f"smollm2-{kind}": Workload(
            "smollm2",
            f"SmolLM2-135M, 64 tokens, {kind} cache",
            _smollm2(models.smollm2, cache),
            variants={"int8": _smollm2(_smollm2_int8, cache)},
            variant_tolerance=_BFLOAT16_LOGITS,
            tokens=64,
            on_request=True,
        )
        for kind, cache in _CACHES.items()
    },
    **{
        f"smollm2-bf16-{kind}": Workload(
            "smollm2",
            f"SmolLM2-135M in bfloat16, 64 tokens, {kind} cache",
            _smollm2(_smollm2_bf16, cache),
            variants={"float32": _smollm2(models.smollm2, cache)},
            tolerance=_BFLOAT16_LOGITS,
            variant_tolerance=1e-3,
            engines=_llama_cpp("BF16"),
            tokens=64,
            on_request=True,
        )
        for kind, cache in _CACHES.items()
    },
    **{
        f"smollm2-{weights}-{kind}": Workload(
            "smollm2",
            f"SmolLM2-135M with {weights} weights, 64 tokens, {kind} cache",
            _smollm2(make_model, cache),
            backends=("dynaxla",),
            tolerance=tolerance,
            engines=engines,
            tokens=64,
            on_request=True,
        )
        for weights, make_model, tolerance, engines in [
            ("int8", _smollm2_int8, 1e-3, _llama_cpp("Q8_0")),
            # Q4_1 has torchao's bits. Q4_0 has no offsets, and is what llama.cpp is tuned for.
            ("int4", models.int4_smollm2, _BFLOAT16_LOGITS, _llama_cpp("Q4_1", "Q4_0")),
        ]
        for kind, cache in _CACHES.items()
    },
    **{
        f"context-{kind}": Workload(
            "context",
            f"SmolLM2-135M, 16 tokens after 128 and 2,000, {kind} cache",
            decoding.continuing(models.smollm2, kind == "static", (128, 2000), 16),
            backends=("dynaxla",),
            on_request=True,
        )
        for kind in _CACHES
    },
    "bert-int8": Workload(
        "narrow",
        "BERT with int8 activations and weights, 4x128",
        inference(partial(models.quantized, models.bert, _DYNAMIC_INT8), masked_tokens, (4, 128)),
        backends=("dynaxla",),
        variants={"float32": inference(models.bert, masked_tokens, (4, 128))},
        # An activation that rounds to the other integer is off by a 127th of the largest.
        tolerance=5e-2,
        variant_tolerance=1e-3,
        arithmetic="i8",
    ),
    "autocast-train": Workload(
        "narrow",
        "MLP step under autocast, 256x512x2048",
        autocast_training,
        tolerance=3e-2,
        arithmetic="bf16",
    ),
    "resnext50": Workload(
        "breadth", "ResNeXt-50, batch 4", inference(models.resnext50, images, (4,)), _AGAINST_EAGER
    ),
    "resnext50-train": Workload(
        "breadth",
        "ResNeXt-50 forward and backward, batch 4",
        training(models.resnext50, labelled_images, (4,)),
        _AGAINST_BOTH_FORMATS,
        tolerance=_CONVNET_GRADIENTS,
    ),
    "unet": Workload(
        "unet",
        "UNet, 4x64x64",
        inference(models.Denoiser, noisy_images, (4,)),
        _AGAINST_EAGER,
        on_request=True,
    ),
    "unet-train": Workload(
        "unet",
        "UNet forward and backward, 4x64x64",
        training(models.Denoiser, noisy_images, (4,)),
        _AGAINST_BOTH_FORMATS,
        on_request=True,
    ),
    "bert-bf16": Workload(
        "narrow",
        "BERT in bfloat16, 4x128",
        inference(models.bert, masked_tokens, (4, 128), dtype=torch.bfloat16),
        tolerance=3e-2,
        arithmetic="bf16",
    ),
    "attention": Workload(
        "kernels",
        "Causal attention, 8 heads, 4,096 tokens",
        function(causal_attention, *[(1, 8, 4096, 64)] * 3),
    ),
    **{
        f"product-{name}": Workload(
            "products",
            f"One product in {name}, 512x768x3072",
            product(512, 768, 3072, getattr(torch, name)),
            _AGAINST_EAGER,
            tolerance=tolerance,
            arithmetic=arithmetic,
            on_request=True,
        )
        for name, arithmetic, tolerance in [
            ("float32", "f32", 1e-3),
            ("bfloat16", "bf16", 3e-2),
            ("int8", "i8", 0),
        ]
    },
    "pointwise": Workload(
        "kernels", "Pointwise chain, 4096x1024", function(pointwise_chain, *[(4096, 1024)] * 2)
    ),
    "softmax": Workload("kernels", "Softmax, 4096x1024", function(softmax, (4096, 1024))),
    "tiny": Workload("kernels", "Three ops, 64 elements", function(three_ops, (64,), (64,))),
    "stream-cold": Workload(
        "shapes",
        "BERT on 200 lengths from 2 to 512, from cold",
        inference(models.bert, masked_tokens, *_STREAM),
        backends=("inductor", "dynaxla"),
        first_call_only=True,
    ),
    # Exact shapes cost a compilation for each length, so by default a sample stands in.
    "stream-warm": Workload(
        "shapes",
        "BERT on every eighth of those lengths, warm",
        inference(models.bert, masked_tokens, *_EVERY_EIGHTH),
        backends=_BUCKETS_AND_EXACT,
    ),
    "stream-warm-all": Workload(
        "shapes",
        "BERT on all 200 lengths, warm",
        inference(models.bert, masked_tokens, *_STREAM),
        backends=_BUCKETS_AND_EXACT,
        on_request=True,
    ),
    "resnet50-batches": Workload(
        "shapes",
        "ResNet-50 at batch sizes 2 to 5",
        inference(models.resnet50, images, (2,), (3,), (4,), (5,)),
        backends=_BUCKETS_AND_EXACT,
    ),
    "pretrained": Workload(
        "scaling",
        "Pretrained MiniLM against random weights, 1x32",
        inference(models.pretrained_minilm, masked_tokens, (1, 32)),
        backends=("dynaxla",),
        variants={"random-weights": inference(models.minilm, masked_tokens, (1, 32))},
    ),
    "depth": Workload(
        "scaling",
        "Compiling 30 layers of BERT against 3",
        inference(partial(models.minilm, 30), masked_tokens, (1, 32)),
        backends=("dynaxla",),
        variants={"3-layers": inference(partial(models.minilm, 3), masked_tokens, (1, 32))},
        first_call_only=True,
        primed=True,
    ),
}


def select(names) -> list[str]:
    """The rows with these names or in these groups; without any, the default rows."""
    if not names:
        return [name for name, workload in WORKLOADS.items() if not workload.on_request]
    rows = []
    for name in names:
        members = [row for row, w in WORKLOADS.items() if w.group == name and not w.on_request]
        members = members or [row for row, w in WORKLOADS.items() if name in (row, w.group)]
        if not members:
            raise LookupError(f"no row or group is called {name!r}; --list shows them")
        rows += members
    return list(dict.fromkeys(rows))
