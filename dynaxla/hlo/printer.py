"""Write a built module as StableHLO text, in MLIR's generic form and without dead ops."""

import re
from collections.abc import Sequence

from dynaxla import pacing
from dynaxla.hlo.graph import Block, Function, Instruction, Value


def type_of(value: Value) -> str:
    return f"tensor<{''.join(f'{n}x' for n in value.extent)}{value.dtype.name}>"


def _types(values: Sequence[Value]) -> str:
    return ", ".join(map(type_of, values))


def _qualified(name: str) -> str:
    return name if "." in name else f"stablehlo.{name}"


def bodies(op: Instruction) -> Sequence[Block]:
    """Its regions, or the body of the function that it calls."""
    if isinstance(op.detail, Function) and isinstance(op.detail.body, Block):
        return [op.detail.body]
    return op.regions


def live_ops(block: Block) -> set[Instruction]:
    """Those of the functions that it calls are included."""
    live: set[Instruction] = set()
    pending = [value.op for value in block.results]
    while pending:
        pacing.give_way()
        op = pending.pop()
        if op not in live:
            live.add(op)
            pending.extend(value.op for value in op.operands)
            pending.extend(value.op for region in bodies(op) for value in region.results)
    return live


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

    def arguments(self, block: Block) -> str:
        return ", ".join(f"{self.define(v.op)}: {type_of(v)}" for v in block.arguments)

    def body(self, block: Block, terminator: str, indent: str) -> None:
        for op in block.ops:
            if op in self.live:
                self.op(op, indent)
        results = block.results
        self.lines.append(
            f'{indent}"{terminator}"({self.names(results)}) : ({_types(results)}) -> ()'
        )

    def function(self, declared: str, block: Block) -> None:
        signature = f"({self.arguments(block)}) -> ({_types(block.results)})"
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
        if isinstance(op.detail, Function):
            self.callees[op.detail.name] = op.detail
        name = _qualified(op.name)
        arity = f":{len(op.results)}" if len(op.results) > 1 else ""
        line = f'{indent}{self.define(op)}{arity} = "{name}"({self.names(op.operands)})'
        for position, region in enumerate(op.regions):
            self.lines.append(f"{indent}}}, {{" if position else f"{line} ({{")
            self.lines.append(f"{indent}^bb0({self.arguments(region)}):")
            self.body(region, "stablehlo.return", indent + "  ")
        if op.regions:
            line = f"{indent}}})"
        if op.attributes:
            line += f" {{{op.attributes}}}"
        line += f" : ({_types(op.operands)}) -> ({_types(op.results)})"
        self.lines.append(f'{line} loc("{op.location}")' if op.location else line)


def module_text(main: Block, name: str) -> str:
    printer = _Printer(main)
    printer.lines.append(f"module @m_{re.sub(r'[^A-Za-z0-9_]', '_', name)} {{")
    printer.function("public @main", main)
    printer.called_functions()
    return "\n".join([*printer.lines, "}", ""])
