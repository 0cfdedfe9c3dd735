"""Export a model: trace it, lower it, and describe in a signature how to call the result."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

import dynaxla
from dynaxla import bounded_json, targets
from dynaxla.bundles import buckets as bucketing
from dynaxla.bundles import graphs, programs, store, translation, trees
from dynaxla.bundles.bundle import Bundle
from dynaxla.bundles.errors import BundleError
from dynaxla.bundles.expressions import Expression, encode_floats
from dynaxla.compat import exported, python_numbers
from dynaxla.frontend import aliasing
from dynaxla.frontend.decompositions import decompositions
from dynaxla.ir import sizes
from dynaxla.ir.plan import TensorType, Var, with_bodies
from dynaxla.lowering.promotion import NUMBER_TYPES
from dynaxla.lowering.segment import StaysExact
from dynaxla.lowering.table import RULES
from dynaxla.passes.padding import with_exact
from dynaxla.portable.modules import as_module
from dynaxla.portable.planning import imported, plan_for

Spec = dict[str, Any]

# torch packs its weight by the CPU's vector width, and so does the rule.
_PACKED_FOR_THIS_CPU = "aten._weight_int4pack_mm_for_cpu"


def _distinct(examples: Any) -> Any:
    """Tracing would take a tensor that is passed twice for one input, and ignore the other."""
    seen: set[int] = set()

    def once(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if repeated else tensor

    return exported.tree_map_only(torch.Tensor, once, examples)


def export(
    model: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    buckets: bucketing.Stated = None,
) -> Bundle:
    """Export a module, a function or an `ExportedProgram` for inference.

    `args`, `kwargs` and `dynamic_shapes` mean what they do to `torch.export.export`. `buckets`
    lists the sizes to make programs for: one list for every dynamic size, or a dict by the name
    of a `Dim` or by a place such as ``"x[0]"``. A size without any gets its maximum and the four
    powers of two below it.
    """
    if isinstance(args, torch.Tensor):
        args = (args,)
    if isinstance(model, ExportedProgram):
        if args or kwargs or dynamic_shapes is not None:
            raise BundleError("an ExportedProgram already has its arguments and dynamic shapes")
        return _Exporter(model, "program", {}).bundle(buckets)
    if not callable(model):
        raise BundleError(f"cannot export a {type(model).__name__}; give a module or a function")
    module, name = as_module(model)
    examples = tuple(args), dict(kwargs or {})
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *examples)
    with python_numbers.as_in_python():
        with torch.no_grad():
            distinct = _distinct(examples)
            program = torch.export.export(module, *distinct, dynamic_shapes=dynamic_shapes)
        return _Exporter(program, name, bucketing.dim_names(module, dynamic_shapes)).bundle(buckets)


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """Into the functional ops that AOTAutograd would give the backend."""
    aliasing.refuse_unsafe_writes(program.graph_module, "export")
    return exported.without_effect_tokens(
        program.run_decompositions(exported.composite_decompositions(RULES) | decompositions())
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_trivial(condition: Expression) -> bool:
    is_equation = isinstance(condition, list) and condition[0] == "eq"
    return condition is True or (is_equation and condition[1] == condition[2])


def _parameters(program: ExportedProgram) -> tuple[list[Any], list[Any]]:
    """The name and tree of each argument that was given by position, and by keyword."""
    args, kwargs = trees.describe(program.call_spec.in_spec, itertools.count())["tuple"]
    known = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
    names = known or [f"args_{position}" for position in range(len(args["tuple"]))]
    return [list(pair) for pair in zip(names, args["tuple"], strict=False)], kwargs["dict"]


class _Exporter:
    def __init__(self, program: ExportedProgram, name: str, dim_names: Mapping[str, str]) -> None:
        self.guards = exported.guard_sources(program)
        self.lowest = exported.lowest_sizes(program)
        self.positional, self.keywords = _parameters(program)
        self.returns = trees.describe(program.call_spec.out_spec, itertools.count())
        self.program = _decomposed(program)
        self.plan = plan_for(self.program.graph_module, name, "export")
        [self.segment] = self.plan.segments
        self.weights: dict[str, torch.Tensor] = {}
        self.weight_names: dict[Any, str] = {}
        pairs = zip(self.plan.graph.inputs, self.program.graph_signature.input_specs, strict=True)
        self.specs = dict(pairs)
        self.inputs = [var for var, spec in self.specs.items() if spec.kind is InputKind.USER_INPUT]
        self.input_names: dict[Var, str] = {}
        for parameter, tree in self.positional + self.keywords:
            names = trees.leaf_names(tree, parameter)
            self.input_names |= {self.inputs[index]: leaf for index, leaf in names.items()}
        self.names: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self._name_symbols(dim_names)
        self.translator = translation.Translator(self.plan, self.names)

    def _name_symbols(self, dim_names: Mapping[str, str]) -> None:
        places = {}
        for var, name in self.input_names.items():
            for axis, dim in enumerate(var.type.shape if isinstance(var.type, TensorType) else ()):
                places[f"{name}[{axis}]"] = sizes.symbols_of(dim)
            places[name] = {s for s, info in self.plan.symbols.items() if info.var is var}
        for place in sorted(places, key=lambda place: place not in dim_names):
            if len(places[place]) == 1:
                name = self.names.setdefault(min(places[place]), dim_names.get(place, place))
                self.aliases |= {name: name, place: name}

    def _tensor(self, var: Var) -> Spec:
        shape = [self.translator.number(dim) for dim in var.tensor.shape]
        return {"dtype": _dtype_name(var.tensor.dtype), "shape": shape}

    def _input(self, var: Var) -> Spec:
        name, argument = self.input_names[var], self.specs[var].arg
        if isinstance(argument, ConstantArgument):
            return {"name": name, "constant": argument.value}
        if isinstance(var.type, TensorType):
            return {"name": name, **self._tensor(var)}
        if var not in self.translator.symbols:
            raise BundleError(f"{name} is neither a strided tensor, a constant nor a size")
        return {"name": name, "number": self.translator.number(var)}

    def _weight(self, name: str, tensor: torch.Tensor | None = None) -> str:
        """Take a copy of a weight, and return its name. Tied weights are stored once."""
        if tensor is None:
            tensor = self.program.state_dict.get(name, self.program.constants.get(name))
        assert isinstance(tensor, torch.Tensor)
        if tensor.is_meta or tensor.dtype is torch.complex128:
            kind = "on the meta device" if tensor.is_meta else "complex128"
            raise BundleError(f"the weight {name} is {kind}, which safetensors cannot store")
        identity = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
        name = self.weight_names.setdefault(identity, name)
        if name not in self.weights:
            self.weights[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=targets.HOST)
            self.weights[name].copy_(tensor.detach())
        return name

    def _operand(self, var: Var) -> Spec:
        if var in self.plan.constants:
            return {"weight": self._weight(f"constant:{var.index}", self.plan.constants[var])}
        if not isinstance(var.type, TensorType):
            if any(node.seed is var for node in self.segment.nodes):
                return {"seed": True}
            dtype = _dtype_name(NUMBER_TYPES[var.type])
            return {"number": self.translator.number(var), "dtype": dtype}
        if var in self.input_names:
            return {"input": self.inputs.index(var)}
        return {"weight": self._weight(self.specs[var].target)}

    def _output(self, output: Any) -> Spec:
        if isinstance(output, Var) and output in self.segment.outputs:
            return {"result": self.segment.outputs.index(output), **self._tensor(output)}
        if isinstance(output, Var) and isinstance(self._argument(output), ConstantArgument):
            return {"constant": self._argument(output).value}
        if isinstance(output, Var | sizes.Size):
            return {"number": self.translator.number(output)}
        return {"constant": output}

    def _argument(self, var: Var) -> Any:
        return self.specs[var].arg if var in self.specs else None

    def _outputs_and_writes(self) -> tuple[list[Spec], list[Spec]]:
        outputs, writes = [], []
        placeholders = [self.specs[var].arg.name for var in self.inputs]
        specs = self.program.graph_signature.output_specs
        for output, spec in zip(self.plan.graph.outputs, specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                outputs.append(self._output(output))
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                writes.append({"input": placeholders.index(spec.target), **self._output(output)})
            elif spec.kind.name.endswith("_MUTATION") and spec.target:
                writes.append({"weight": self._weight(spec.target), **self._output(output)})
            else:
                raise BundleError(f"a bundle cannot have an output of the kind {spec.kind.name}")
        return outputs, writes

    def _conditions(self, inputs: list[Spec]) -> list[Expression]:
        # Strict export numbers the inputs.
        by_name = {f"flat_args[{index}]": spec for index, spec in enumerate(inputs)}
        by_name |= {spec["name"]: spec for spec in inputs}

        def length(name: str, axis: int | None) -> Expression:
            # A guard says args[0] where the signature says args_0.
            spec = by_name.get(name) or by_name[name.replace("[", "_", 1).replace("]", "", 1)]
            return spec["number"] if axis is None else spec["shape"][axis]

        asserts = [n for n in self.plan.graph.nodes if n.op.packet == "aten._assert_scalar"]
        found = [translation.guard(source, length) for source in self.guards]
        found += [self.translator.number(node.args[0]) for node in asserts]
        return list({repr(c): c for c in found if not _is_trivial(c)}.values())

    def _lower(self, buckets: Mapping[str, list[int]]) -> tuple[list[Spec], dict[str, bytes]]:
        while True:
            try:
                return programs.lower_buckets(self.segment, self.plan.settings, buckets, self.names)
            except StaysExact as needed:
                self.segment = with_exact(self.segment, needed)

    def _size(self, symbol: str, buckets: list[int], stated: bool) -> Spec:
        name, spec = self.names[symbol], {"min": self.lowest.get(symbol, 1), "buckets": buckets}
        if symbol not in self.segment.exact or buckets == list(range(buckets[0], buckets[-1] + 1)):
            lowest = buckets[0] if symbol in self.segment.exact else spec["min"]
            return spec | {"min": lowest}
        reason = self.segment.exact[symbol]
        for node in self.segment.nodes:
            reason = graphs.without_folders(reason, node)
        if not stated:
            raise BundleError(f"{name} cannot be padded: {reason}. State each size in buckets=")
        warnings.warn(f"the bundle takes only {name} in {buckets}: {reason}", stacklevel=4)
        return spec | {"exact": reason}

    def _graph(self, files: dict[str, bytes]) -> Spec | None:
        """Adds the ops themselves to `files`, if they are plain data, and says how to call them."""
        plan = imported(self.program.graph_module, self.plan.name)
        try:
            files[store.GRAPH] = graphs.dumps(plan)
        except graphs.NotPlain:
            return None
        specs, constants = list(self.specs.values()), {v.index: v for v in self.plan.constants}
        names = [spec.target or spec.arg.name for spec in specs]
        written = [
            None if spec.kind is OutputKind.USER_OUTPUT else names.index(spec.target)
            for spec in self.program.graph_signature.output_specs
        ]
        variables = [*self.specs, *(constants.get(var.index) for var in plan.constants)]
        used = {
            *self.inputs,
            *self.segment.inputs,
            *(variables[at] for at in written if at is not None),
        }
        is_packed = any(n.op.packet == _PACKED_FOR_THIS_CPU for n in with_bodies(plan.graph.nodes))
        return {
            "file": store.GRAPH,
            "inputs": [self._source(var) if var and var in used else {} for var in variables],
            "written": written,
            "symbols": {name: symbol for symbol, name in self.names.items()},
            "packed_for": torch.backends.cpu.get_cpu_capability() if is_packed else "",
        }

    def _source(self, var: Var) -> Spec:
        return {"input": self.inputs.index(var)} if var in self.inputs else self._operand(var)

    def bundle(self, stated: bucketing.Stated) -> Bundle:
        given = bucketing.stated_for(stated, self.aliases)
        buckets = {
            s: bucketing.choose(n, self.lowest.get(s, 1), self.plan.symbols[s].upper, given.get(n))
            for s, n in self.names.items()
        }
        for info in self.segment.symbols.values():
            # Called for its check: it raises for a symbol that no input determines.
            self.translator.number(info.var)
        inputs = [self._input(var) for var in self.inputs]
        outputs, writes = self._outputs_and_writes()
        entries, files = self._lower(buckets)
        dynamic = {}
        for symbol, name in self.names.items():
            dynamic[name] = self._size(symbol, buckets[symbol], name in given)
        signature = {
            "producer": f"dynaxla {dynaxla.__version__}",
            "stablehlo_version": programs.version_needed(files.values()),
            "name": self.plan.name,
            "positional": self.positional,
            "keywords": self.keywords,
            "returns": self.returns,
            "inputs": inputs,
            "outputs": outputs,
            "writes": writes,
            "sizes": dynamic,
            "conditions": self._conditions(inputs),
            "operands": [self._operand(var) for var in self.segment.inputs],
            "programs": entries,
        }
        signature["graph"] = self._graph(files)
        try:
            bounded_json.check_depth(signature)
        except bounded_json.TooDeep as problem:
            raise BundleError(f"the signature {problem}; flatten arguments and results") from None
        return Bundle((encode_floats(signature), files, self.weights))
