"""Compile the rules for an H100, many to a module."""

import collections
import dataclasses

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from dynaxla import targets
from dynaxla.frontend.importer import import_graph
from dynaxla.ir.plan import Place, Sizing
from dynaxla.lowering.table import ops_with_rules, rules_for
from dynaxla.options import Options
from dynaxla.passes import pipeline
from dynaxla.targets.cuda import h100

_OPS_IN_A_MODULE = 40
# torch rewrites these before any backend sees them.
_DECOMPOSED = {"aten.true_divide.Scalar"}
CUDA = targets.named("cuda")


@dataclasses.dataclass
class Outcome:
    compiled: set = dataclasses.field(default_factory=set)
    fallbacks: dict = dataclasses.field(default_factory=dict)
    failures: dict = dataclasses.field(default_factory=dict)
    untraced: dict = dataclasses.field(default_factory=dict)
    """torch itself cannot trace these samples."""


def _trace(samples):
    def call_all(*tensors):
        given, results = iter(tensors), []
        for op, *arguments in samples:
            args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), arguments)
            results += [x for x in tree_leaves(op(*args, **kwargs)) if torch.is_tensor(x)]
        # A view that is returned would be made in ATen.
        return [result.clone() for result in results]

    tensors = [x.detach() for sample in samples for x in sample.tensors()]
    return make_fx(call_all, tracing_mode="fake")(*tensors)


def _compile(module, outcome):
    plan = import_graph(module, "rules")
    plan.target = CUDA.name
    plan = pipeline.run(plan, Options())
    settings = CUDA.settings(plan.settings, CUDA.unguarded())
    for segment in plan.segments:
        sizing = Sizing(tuple((name, segment.symbols[name].sample) for name in segment.sizing))
        h100.compile_module(CUDA.lower(segment, sizing, settings).text, CUDA.flags(settings))
    graphs = [graph for node in plan.graph.nodes for graph in node.subgraphs()]
    nodes = [node for part in (*plan.segments, *graphs) for node in part.nodes]
    outcome.compiled.update(node.op.name for node in nodes)
    declined = [node for node in plan.graph.nodes if node.place is Place.FALLBACK]
    outcome.fallbacks.update({node.op.name: node.reason for node in declined})


def _check(samples, outcome):
    """A module that fails is halved, until the op at fault stands alone."""
    blamed = outcome.untraced
    try:
        module = _trace(samples)
        blamed = outcome.failures
        _compile(module, outcome)
    except Exception as error:
        if len(samples) == 1:
            blamed[samples[0].name] = " ".join(str(error).split())[:300]
            return
        _check(samples[: len(samples) // 2], outcome)
        _check(samples[len(samples) // 2 :], outcome)


def _rule_of(name):
    return rules_for(name, CUDA.rules)[-1]


def check(samples):
    """Of the overloads that share a rule, one stands for all."""
    chosen, outcome = collections.defaultdict(list), Outcome()
    for sample in samples:
        is_op = rules_for(sample.name, CUDA.rules)
        chosen[_rule_of(sample.name) if is_op else sample.name].append(sample)
    # Where the first overload is declined or optimized away, the next is tried.
    while pending := [waiting.pop(0) for waiting in chosen.values() if waiting]:
        for start in range(0, len(pending), _OPS_IN_A_MODULE):
            _check(pending[start : start + _OPS_IN_A_MODULE], outcome)
        for name in outcome.compiled:
            chosen.pop(_rule_of(name), None)
    return outcome


def by_state(outcome):
    """Every rule, under the name of one of its ops."""
    names = collections.defaultdict(list)
    for name in sorted(ops_with_rules(CUDA.rules)):
        names[_rule_of(name)].append(name)
    states = {
        "failed": outcome.failures,
        "compiled": outcome.compiled,
        "fell back": outcome.fallbacks,
    }
    found = {state: [] for state in (*states, "never traced", "without a sample")}
    for group in names.values():
        hits = ((state, name) for state in states for name in group if name in states[state])
        state, name = next(hits, ("without a sample", group[0]))
        found["never traced" if name in _DECOMPOSED else state].append(name)
    return found
