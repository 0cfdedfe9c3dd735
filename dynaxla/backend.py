"""The entry point that ``torch.compile(backend="dynaxla")`` finds."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

# First, so that a private name that torch has moved gets an error that says so.
from dynaxla.compat import required  # noqa: F401

# isort: split
from dynaxla import events, targets
from dynaxla.cache import keys
from dynaxla.compat import (
    aot,
    aot_cache,
    assumptions,
    dynamo,
    frame_hooks,
    python_numbers,
    python_random,
)
from dynaxla.compat.versions import naming_missing_hooks
from dynaxla.compiler import background, disk, records
from dynaxla.compiler.records import GraphRecord
from dynaxla.diagnostics import recompiles, repro, unused
from dynaxla.diagnostics.preview import previewing
from dynaxla.diagnostics.reporter import Reporter
from dynaxla.diagnostics.verify import verifying
from dynaxla.errors import CompilationError, DynaxlaError
from dynaxla.frontend import aliasing, integers, optimizers, retyped_views, shard_globs
from dynaxla.frontend import pipeline as frontend
from dynaxla.frontend.decompositions import decompositions
from dynaxla.frontend.importer import import_graph
from dynaxla.frontend.source_lines import user_line
from dynaxla.ir.plan import Plan, SymbolInfo, TensorType
from dynaxla.lowering import table
from dynaxla.options import Options, resolve
from dynaxla.passes import pipeline
from dynaxla.runtime.program import Program
from dynaxla.settings import Settings

log = logging.getLogger("dynaxla")

_BACKWARD = " (backward)"

unused.watch()
with naming_missing_hooks():
    optimizers.install()
    frame_hooks.install(
        python_numbers.as_in_python, python_random.as_in_python, unused.watch_checkpoints
    )


@events.noting_failure()
@naming_missing_hooks()
def dynaxla(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    unused.note_graph()
    resolved = resolve(options, mode)
    functionalize = aliasing.prepare_writes(module, resolved.functionalize)
    resolved = dataclasses.replace(resolved, functionalize=functionalize)
    homes = {str(x.device) for x in example_inputs if isinstance(x, torch.Tensor)}
    resident = [targets.RESIDENT[home] for home in homes & targets.RESIDENT.keys()]
    if resident:
        # It learns of changed weights from their memory.
        resolved = dataclasses.replace(resolved, freeze=False)
    frame = dynamo.current_frame()
    graph = GraphRecord(frame, resolved, dynamo.recompile_reason(), dynamo.break_after(module))
    recompiles.note_circumstances(graph)
    log.debug("received %s (%s:%d) from Dynamo", frame.name, frame.file, frame.line)

    with_views = retyped_views.take_out(module)
    frontend.rewrite_dynamo_graph(module, resolved, any(target.mesh for target in resident))
    names = dynamo.input_names(module)
    if resolved.shard:
        names = shard_globs.checked_names(module, names, resolved)
    planner = _Planner(graph, names)
    obstacle = aot_cache.obstacle(module, example_inputs) if disk.is_on(resolved) else "it is off"
    tag = None if obstacle else planner.cache_tag(module)
    compiled = aot.trace(
        module, example_inputs, planner, decompositions(), resolved.functionalize, tag
    )

    graph.seconds = time.time() - graph.started
    graph.plan_cache = f"not used: {obstacle}" if obstacle else "miss" if planner.ran else "hit"
    log.debug("traced %s in %.3f s; plan cache: %s", frame.name, graph.seconds, graph.plan_cache)
    graph.accepts = assumptions.of_current_graph()
    events.count("graphs")
    records.live.add(graph)
    for add_guards in records.before_guards:
        add_guards(graph)
    records.announce(graph)
    if not resolved.preview:
        recompiles.note_graph(graph)
    return with_views(compiled)


def _reset() -> None:
    background.forget()
    dynamo.fix_search_order(False)
    recompiles.forget_warnings()


# torch._dynamo.reset() calls this.
dynaxla.reset = _reset  # type: ignore[attr-defined]


class _Planner:
    """Turns AOTAutograd's graphs into plans, and plans into programs."""

    def __init__(self, graph: GraphRecord, input_names: list[str]) -> None:
        self.graph = graph
        self.input_names = input_names
        self.forward_symbols: dict[str, SymbolInfo] = {}
        self.settings = Settings.traced(kernels=graph.options.kernels == "auto")
        self.ran = self.has_backward = False
        self.first_program: Program | None = None

    def cache_tag(self, module: GraphModule) -> str:
        """All that a plan depends on besides the graph. It quotes the user's names and lines."""
        lines = list(map(user_line, aliasing.all_nodes(module)))
        options = self.graph.options.affecting_code()
        code = [keys.SOURCE, sorted(table.fingerprints().items()), self.settings]
        code += [(home, target.name) for home, target in targets.RESIDENT.items()]
        return repr([*code, options, self.graph.frame.name, self.input_names, lines])

    def adjust_split(self, forward: GraphModule, backward: GraphModule, returned: int) -> None:
        self.has_backward = True
        frontend.rewrite_saved(forward, backward, returned, self.graph.options)

    def forward(self, module: GraphModule) -> Plan:
        frontend.rewrite_forward(module, self.graph.options)
        known = dict(enumerate(self.input_names))
        names = [known.get(position, "") for position in aot.original_positions(module)]  # type: ignore[arg-type]
        plan = import_graph(module, self.graph.frame.name, names)
        static = [plan.graph.inputs[position] for position in aot.parameter_positions()]
        plan.parameters = [var for var in static if isinstance(var.type, TensorType)]
        plan.is_inference = not self.has_backward
        self.forward_symbols = plan.symbols
        return self._run_passes(plan, module)

    def backward(self, module: GraphModule) -> Plan:
        plan = import_graph(module, f"{self.graph.frame.name}{_BACKWARD}")
        for name in plan.symbols.keys() & self.forward_symbols.keys():
            origin = self.forward_symbols[name].origin
            plan.symbols[name] = dataclasses.replace(plan.symbols[name], origin=origin)
        return self._run_passes(plan, module)

    def _run_passes(self, plan: Plan, module: GraphModule) -> Plan:
        self.ran, start = True, time.perf_counter()
        # The backward graph may be planned later, under other settings.
        plan.settings = self.settings
        integers.compute_on_host(plan)
        try:
            plan = pipeline.run(plan, self.graph.options)
        except CompilationError as error:
            repro.attach(error, repro.Case.of(import_graph(module, plan.name)), self.graph.options)
            raise
        message = "planned %s in %.3f s: %d ops, %d steps, %d XLA segments"
        counts = len(plan.graph.nodes), len(plan.steps), len(plan.segments)
        log.debug(message, plan.name, time.perf_counter() - start, *counts)
        return plan

    def restorer(self) -> aot_cache.Restore:
        frame = dataclasses.replace(self.graph.frame, code=None)
        return functools.partial(_restore, keys.SOURCE, frame, self.graph.options)

    def link(self, plan: Plan) -> Program:
        graph = self.graph
        if not plan.name.endswith(_BACKWARD):
            graph.plans.clear()  # A plan from the cache may have been refused after it was linked.
        hook = previewing if graph.options.preview else verifying if graph.options.verify else None
        program = Program(plan, graph, Reporter(graph), hook)
        if program.is_forward:
            self.first_program = program
        elif self.first_program:
            self.first_program.precede(program)
        return program


_restoring: ContextVar[_Planner] = ContextVar("restoring")


def _restore(
    source: str, frame: dynamo.Frame, options: Options, plan: Plan, conditions: list[Any]
) -> Program:
    """Link a plan that torch's precompile has kept. A backward plan follows its forward plan."""
    if source != keys.SOURCE:
        raise DynaxlaError(f"{frame.name} was precompiled by dynaxla {source}, not {keys.SOURCE}")
    if plan.name.endswith(_BACKWARD):
        return _restoring.get().link(plan)
    unused.note_graph()
    graph = GraphRecord(frame, options, plan_cache="precompiled")
    graph.accepts = assumptions.as_test(conditions, {})
    _restoring.set(planner := _Planner(graph, []))
    program = planner.link(plan)
    records.live.add(graph)
    records.announce(graph)
    return program
