"""Write a built function as StableHLO text, in MLIR's generic form and without dead ops."""

import re
from collections.abc import Sequence

from dynaxla.hlo.graph import Block, Instruction, Value


def type_of(value: Value) -> str:
    return f"tensor<{''.join(f'{n}x' for n in value.extent)}{value.dtype.name}>"


def _types(values: Sequence[Value]) -> str:
    return ", ".join(map(type_of, values))


def _qualified(name: str) -> str:
    return name if "." in name else f"stablehlo.{name}"


def live_ops(block: Block) -> set[Instruction]:
    live: set[Instruction] = set()
    pending = [value.op for value in block.results]
    while pending:
        op = pending.pop()
        if op not in live:
            live.add(op)
            pending.extend(value.op for value in op.operands)
            pending.extend(value.op for region in op.regions for value in region.results)
    return live


class _Printer:
    def __init__(self, main: Block) -> None:
        self.live = live_ops(main)
        self.numbers: dict[Instruction, int] = {}
        self.lines: list[str] = []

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

    def op(self, op: Instruction, indent: str) -> None:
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
    signature = f"({printer.arguments(main)}) -> ({_types(main.results)})"
    printer.lines.append(f"  func.func public @main{signature} {{")
    printer.body(main, "func.return", "    ")
    return "\n".join([*printer.lines, "  }", "}", ""])
