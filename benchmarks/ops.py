"""Single ops, compiled against eager: the groups `ops` and `op-db`.

An op takes so little that both sides share one process. They take turns, and the best time of each
counts. A call of a compiled function costs about 0.1 ms whatever it does, which is allowed for.
"""

import functools
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.op_table import OPS

ALLOWANCE = 1e-4
_ELEMENTS = 2**19
# An op of `op_db` that takes eager longer at that size is cubic or worse, and is left out.
_LONGEST_SECONDS = 0.25

Case = tuple[str, Callable, list, bool]


def _common(is_wanted: Callable[[str], bool]) -> Iterator[Case]:
    for key, (function, *makers) in OPS.items():
        for backward in [False, True] if key.endswith("*") else [False]:
            if is_wanted(name := key.rstrip("*") + " +grad" * backward):
                yield name, function, [make() for make in makers], backward


def _enlarged(sample):
    """The sample's tensors tiled, so that each length that its input has grows alike."""
    lengths = [n for n in sample.input.shape if n > 1]
    factor = round((_ELEMENTS / sample.input.numel()) ** (1 / len(lengths)))

    def tiled(x):
        x = x.detach().repeat([factor if n in lengths else 1 for n in x.shape])
        # Repeated values would flatter a sort.
        return x * (1 - torch.rand_like(x) / 1000) if x.is_floating_point() else x

    return tree_map_only(torch.Tensor, tiled, [sample.input, sample.args, sample.kwargs])


def _op_db(is_wanted: Callable[[str], bool]) -> Iterator[Case]:
    """Each entry with the first of its largest samples that eager takes when it is enlarged."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if not is_wanted(op.full_name) or not op.supports_dtype(torch.float32, "cpu"):
            continue
        samples = [s for s in op.sample_inputs("cpu", torch.float32) if torch.is_tensor(s.input)]
        samples = [s for s in samples if s.input.layout == torch.strided and s.input.numel() > 3]
        for sample in sorted(samples, key=lambda s: (abs(s.input.ndim - 2), -s.input.numel()))[:3]:

            def function(x, args, kwargs, op=op.op):
                return op(x, *args, **kwargs)

            try:
                inputs = _enlarged(sample)
                if _fits(function, inputs):
                    yield op.full_name, function, inputs, False
                    break
            except Exception:
                continue


def _fits(function, inputs) -> bool:
    def elements(values):
        return sum(x.numel() for x in tree_leaves(values) if torch.is_tensor(x))

    if elements(inputs) > 16 * _ELEMENTS:
        return False
    try:
        predicted = function(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), inputs))
    except NotImplementedError:
        predicted = []
    if elements(predicted) > 32 * _ELEMENTS:
        return False
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start < _LONGEST_SECONDS


GROUPS = {"ops": _common, "op-db": _op_db}


def _runners(function, inputs, backward):
    torch._dynamo.reset()
    compiled = torch.compile(lambda *a: function(*a), backend="dynaxla")
    if not backward:
        return [functools.partial(f, *inputs) for f in (function, compiled)]
    weight = torch.randn_like(function(*inputs))
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    return [
        lambda f=f: torch.autograd.grad(f(*inputs), leaves, weight) for f in (function, compiled)
    ]


def _best_time(run) -> float:
    # The pause lets the other side's threads stop spinning.
    time.sleep(0.01)
    times, end = [], time.perf_counter() + 0.02
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _take_turns(runners) -> list[float]:
    rounds = [[_best_time(run) for run in runners] for _ in range(3)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _measure(function, inputs, backward) -> dict:
    import dynaxla

    pair = _runners(function, inputs, backward)
    dynaxla.reset_stats()
    for run in pair:
        run()
    counts = dynaxla.stats()
    eager, ours = _take_turns(pair)
    where = "delegated" if counts.delegated_ops else "fallback" if counts.fallback_ops else "XLA"
    return {"eager": eager, "dynaxla": ours, "ran": where if counts.graphs else "no graph"}


def slowdown(op: dict) -> float:
    return max(op["dynaxla"] - ALLOWANCE, 0) / op["eager"]


def measure(group: str, wanted: tuple[str, ...], progress: Callable[[str], None]) -> list[dict]:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    found = []
    for name, *case in GROUPS[group](lambda name: any(part in name for part in wanted or [""])):
        try:
            found.append(op := {"group": group, "name": name, **_measure(*case)})
        except Exception as error:
            progress(f"{name}: left out, after {type(error).__name__}")
        else:
            times = f"{op['dynaxla'] * 1e3:.2f} ms, eager {op['eager'] * 1e3:.2f}"
            progress(f"{name}: {slowdown(op):.1f} ({times}; {op['ran']})")
    return found
