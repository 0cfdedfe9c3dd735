"""Write a built module as StableHLO text, in MLIR's generic form and without dead ops."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dynaxla import pacing
from dynaxla.hlo.attributes import Attributes, ChannelsLast, Enum, Layout, Sharding, Struct
from dynaxla.hlo.graph import Block, Function, Instruction, Value, live_ops

_ESCAPED = re.compile(rb'["\\]|[^ -~]')
_NUMPY_KINDS = {"i": "i", "u": "ui", "f": "f"}


def _tensor(extent: Sequence[int], element: str) -> str:
    return f"tensor<{''.join(f'{n}x' for n in extent)}{element}>"


def _type(value: Value) -> str:
    return _tensor(value.extent, value.dtype.name)


def _types(values: Sequence[Value]) -> str:
    return ", ".join(map(_type, values))


def _qualified(name: str) -> str:
    return name if "." in name else f"stablehlo.{name}"


def _string(text: str) -> str:
    return '"' + _ESCAPED.sub(lambda byte: b"\\%02X" % ord(byte[0]), text.encode()).decode() + '"'


def _element_type(dtype: np.dtype) -> str:
    if dtype.kind == "c":
        return f"complex<f{4 * dtype.itemsize}>"
    return "i1" if dtype.kind == "b" else f"{_NUMPY_KINDS[dtype.kind]}{8 * dtype.itemsize}"


def _number(x: np.ndarray) -> str:
    if x.dtype.kind != "f":
        return str(x.item())
    if np.isfinite(x):
        return f"{x.item():.{16 if x.itemsize == 8 else 8}e}"
    return f"0x{x.view(f'u{x.itemsize}').item():X}"


def _dense(data: np.ndarray) -> str:
    if data.size == 0:
        literal = ""
    elif data.dtype.kind == "b":
        literal = str(data.tolist()).lower()
    elif data.ndim == 0 and data.dtype.kind != "c":
        literal = _number(data)
    else:
        literal = f'"0x{data.tobytes().hex()}"'
    return f"dense<{literal}> : {_tensor(data.shape, _element_type(data.dtype))}"


def _struct(struct: Struct) -> str:
    values = ((field.name, getattr(struct, field.name)) for field in dataclasses.fields(struct))
    fields = (f"{name} = {list(x) if isinstance(x, tuple) else x}" for name, x in values)
    return f"#stablehlo.{struct.keyword}<{', '.join(fields)}>"


def _attribute(value: Any) -> str:
    match value:
        case tuple():
            return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"
        case np.ndarray():
            return _dense(value)
        case bool() | np.bool_():
            return str(value).lower()
        case int():
            return f"{value} : i64"
        case float() | np.integer() | np.floating():
            number = np.asarray(value)
            return f"{_number(number)} : {_element_type(number.dtype)}"
        case str():
            return _string(value)
        case list():
            return f"[{', '.join(map(_attribute, value))}]"
        case dict():
            return "{" + ", ".join(f"{name} = {_attribute(x)}" for name, x in value.items()) + "}"
        case Enum(kind, member):
            return f"#stablehlo<{kind} {member}>"
        case Struct():
            return _struct(value)
        case Function(name):
            return f"@{name}"
        case Layout(order):
            return f"dense<{list(order) or ''}> : tensor<{len(order)}xindex>"
        case ChannelsLast(rank):
            space = ", ".join(map(str, range(rank)))
            return f"#stablehlo.conv<[b, {space}, f]x[{space}, i, o]->[b, {space}, f]>"
        case Sharding(axes):
            listed = ("?" if names is None else ", ".join(map(_string, names)) for names in axes)
            dims = ", ".join("{" + names + "}" for names in listed)
            return f"#sdy.sharding<@mesh, [{dims}]>"
    raise TypeError(f"{value!r} is no attribute")


def _suffix(attributes: Attributes) -> str:
    return f" {_attribute(attributes)}" if attributes else ""


class _Printer:
    def __init__(self, main: Block) -> None:
        self.live = live_ops(main)
        self.numbers: dict[Instruction, int] = {}
        self.lines: list[str] = []
        self.callees: dict[str, Function] = {}

    def define(self, op: Instruction) -> str:
        self.numbers[op] = len(self.numbers)
        return f"%{self.numbers[op]}"

    def names(self, values: Sequence[Value]) -> str:
        return ", ".join(
            f"%{self.numbers[v.op]}" + (f"#{v.index}" if len(v.op.results) > 1 else "")
            for v in values
        )

    def arguments(self, block: Block, attributes: Sequence[Attributes] = ()) -> str:
        pairs = zip(block.arguments, attributes or [{}] * len(block.arguments), strict=True)
        return ", ".join(f"{self.define(v.op)}: {_type(v)}{_suffix(own)}" for v, own in pairs)

    def body(self, block: Block, terminator: str, indent: str) -> None:
        for op in block.ops:
            if op in self.live:
                self.op(op, indent)
        results = block.results
        self.lines.append(
            f'{indent}"{terminator}"({self.names(results)}) : ({_types(results)}) -> ()'
        )

    def function(
        self,
        declared: str,
        block: Block,
        arguments: Sequence[Attributes] = (),
        results: Sequence[Attributes] = (),
    ) -> None:
        pairs = zip(block.results, results or [{}] * len(block.results), strict=True)
        returned = ", ".join(f"{_type(x)}{_suffix(own)}" for x, own in pairs)
        signature = f"({self.arguments(block, arguments)}) -> ({returned})"
        self.lines.append(f"  func.func {declared}{signature} {{")
        self.body(block, "func.return", "    ")
        self.lines.append("  }")

    def called_functions(self) -> None:
        done: set[str] = set()
        while pending := [f for name, f in self.callees.items() if name not in done]:
            for callee in pending:
                done.add(callee.name)
                if isinstance(callee.body, Block):
                    self.function(f"private @{callee.name}", callee.body)
                else:
                    self.lines.append(callee.body)

    def op(self, op: Instruction, indent: str) -> None:
        pacing.give_way()
        if callee := op.callee:
            self.callees[callee.name] = callee
        name = _qualified(op.name)
        arity = f":{len(op.results)}" if len(op.results) > 1 else ""
        line = f'{indent}{self.define(op)}{arity} = "{name}"({self.names(op.operands)})'
        for position, region in enumerate(op.regions):
            self.lines.append(f"{indent}}}, {{" if position else f"{line} ({{")
            self.lines.append(f"{indent}^bb0({self.arguments(region)}):")
            self.body(region, "stablehlo.return", indent + "  ")
        if op.regions:
            line = f"{indent}}})"
        line += f"{_suffix(op.attributes)} : ({_types(op.operands)}) -> ({_types(op.results)})"
        self.lines.append(f'{line} loc("{op.location}")' if op.location else line)


def module_text(
    name: str,
    attributes: Attributes,
    mesh: Sequence[tuple[str, int]],
    main: Block,
    arguments: Sequence[Attributes],
    results: Sequence[Attributes],
) -> tuple[str, str]:
    """The text before the first op of `main`, and the rest. The last two hold attributes."""
    printer = _Printer(main)
    stated = f" attributes{_suffix(attributes)}" if attributes else ""
    printer.lines.append(f"module @m_{re.sub(r'[^A-Za-z0-9_]', '_', name)}{stated} {{")
    if mesh:
        axes = ", ".join(f"{_string(axis)}={size}" for axis, size in mesh)
        printer.lines.append(f"  sdy.mesh @mesh = <[{axes}]>")
    start = len(printer.lines) + 1
    printer.function("public @main", main, arguments, results)
    printer.called_functions()
    return "\n".join([*printer.lines[:start], ""]), "\n".join([*printer.lines[start:], "}", ""])


def effect_text(target: str) -> str:
    """A custom call that has neither operands nor results."""
    kind = {"api_version": np.int32(4), "backend_config": {}, "has_side_effect": True}
    return (
        f'    "stablehlo.custom_call"(){_suffix({"call_target_name": target, **kind})} : () -> ()\n'
    )
