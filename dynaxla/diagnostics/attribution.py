"""Say which of a segment's nodes each instruction of its optimized module works for.

XLA times only whole kernels. One that fuses several ops is divided by the work that each put in.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dynaxla.compat.xla_profiler import Span

COPY = -1
"""In place of a node's position: a copy that XLA added, or work that no node can be found for."""

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_POSITION = re.compile(r'op_name="[^"]*?#(\d+)')
_NAME = re.compile(r"%([\w.-]+)")
_DIMS = re.compile(r"\[([\d,]*)\]")
_WINDOW = re.compile(r"window=\{size=([\dx]+)")

_CONTROL = ("while", "conditional", "call")
# Rough costs for each element, with an addition as one. Only their order of magnitude matters.
_COSTS = {
    **dict.fromkeys(["parameter", "constant", "bitcast", "broadcast", "reshape", "tuple"], 0),
    **dict.fromkeys(["get-tuple-element", "reduce-precision", "iota"], 0),
    **dict.fromkeys(["divide", "sqrt", "rsqrt", "remainder", "gather", "transpose"], 4),
    **dict.fromkeys(["exponential", "exponential-minus-one", "log", "log-plus-one"], 16),
    **dict.fromkeys(["tanh", "erf", "logistic"], 16),
    **dict.fromkeys(["sine", "cosine", "tan", "atan2", "power", "cbrt"], 64),
    **dict.fromkeys(["dot", "convolution"], 256),
}


@dataclass
class _Instruction:
    opcode: str
    elements: int
    window: int
    mentions: list[str]
    """Its operands, and the computations that it calls."""
    position: int | None


class Attribution:
    def __init__(self, text: str) -> None:
        self._instructions: dict[str, _Instruction] = {}
        self._computations: dict[str, list[str]] = {}
        self._readers: dict[str, list[str]] = defaultdict(list)
        self._shares: dict[str, dict[int, float]] = {}
        names: list[str] = []
        for line in text.splitlines():
            if found := _COMPUTATION.match(line):
                names = self._computations[found[1]] = []
            elif found := _INSTRUCTION.match(line):
                names.append(found[1])
                self._read(*found.groups())

    def _read(self, name: str, type_: str, opcode: str, rest: str) -> None:
        shapes = [math.prod(map(int, filter(None, d.split(",")))) for d in _DIMS.findall(type_)]
        window, position = _WINDOW.search(rest), _POSITION.search(rest)
        self._instructions[name] = instruction = _Instruction(
            opcode,
            max(shapes, default=1),
            math.prod(map(int, window[1].split("x"))) if window else 1,
            _NAME.findall(rest),
            int(position[1]) if position else None,
        )
        for mentioned in instruction.mentions:
            self._readers[mentioned].append(name)

    def _inside(self, instruction: _Instruction) -> list[_Instruction]:
        names = [name for m in instruction.mentions for name in self._computations.get(m, ())]
        return [self._instructions[name] for name in names]

    def _position(self, instruction: _Instruction) -> int | None:
        """XLA's rewrites drop a location, but may keep that of a reduction's body."""
        if instruction.position is not None:
            return instruction.position
        inner = map(self._position, reversed(self._inside(instruction)))
        return next((position for position in inner if position is not None), None)

    def _work(self, instruction: _Instruction) -> float:
        elements = instruction.elements * instruction.window
        if instruction.opcode == "reduce":
            elements = self._instructions[instruction.mentions[0]].elements
        return elements * _COSTS.get(instruction.opcode, 1)

    def _of_neighbour(self, name: str) -> int:
        """That of the nearest instruction that it feeds; or failing that, that feeds it."""
        for onward in (self._readers.__getitem__, lambda n: self._instructions[n].mentions):
            nearest, seen = [name], {name}
            for each in nearest:
                if (position := self._position(self._instructions[each])) is not None:
                    return position
                new = [n for n in onward(each) if n not in seen and n in self._instructions]
                seen.update(new)
                nearest += new
        return COPY

    def _divide(self, name: str) -> dict[int, float]:
        if (instruction := self._instructions.get(name)) is None:
            return {COPY: 1.0}
        parts = self._inside(instruction) if instruction.opcode == "fusion" else [instruction]
        working = [part for part in parts if self._work(part)]
        if working and all(part.opcode == "copy" and part.position is None for part in working):
            return {COPY: 1.0}
        work: dict[int, float] = defaultdict(float)
        for part in working:
            position = self._position(part)
            work[self._of_neighbour(name) if position is None else position] += self._work(part)
        total = sum(work.values())
        return {p: w / total for p, w in work.items()} or {self._of_neighbour(name): 1.0}

    def shares(self, instruction: str) -> dict[int, float]:
        """By the position of a node, or `COPY`. They add up to one."""
        if instruction not in self._shares:
            self._shares[instruction] = self._divide(instruction)
        return self._shares[instruction]

    def _is_control(self, name: str) -> bool:
        return name in self._instructions and self._instructions[name].opcode in _CONTROL

    def seconds(self, spans: Sequence[Span]) -> dict[int, float]:
        """Kernels that overlap share that time. A loop gets what passes between its kernels."""
        edges = [(span.start, 1, span.instruction) for span in spans]
        edges += [(span.end, -1, span.instruction) for span in spans]
        running, last = Counter[str](), 0.0
        spent: dict[str, float] = defaultdict(float)
        for now, change, name in sorted(edges):
            busy = [each for each in running if not self._is_control(each)] or list(running)
            for each in busy:
                spent[each] += (now - last) / len(busy)
            running[name], last = running[name] + change, now
            if not running[name]:
                del running[name]
        by_node: dict[int, float] = defaultdict(float)
        for name, seconds in spent.items():
            for position, share in self.shares(name).items():
                by_node[position] += seconds * share
        return by_node
