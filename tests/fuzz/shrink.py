"""Cut a program down while it still disagrees with eager in the same way."""

import dataclasses
import re
import time

from tests.fuzz.compare import check
from tests.fuzz.programs import mentioned


def pruned(case, outputs, keep_writes=True):
    needed, lines = set(outputs), []
    for name, expression in reversed(case.lines):
        if name in needed or (keep_writes and "_(" in expression):
            needed.update(mentioned(expression))
            lines.insert(0, (name, expression))
    return dataclasses.replace(case, lines=tuple(lines), outputs=tuple(outputs))


def simpler(case):
    for name, _ in case.lines:
        yield pruned(case, [name], keep_writes=False)
    for name in case.outputs:
        yield pruned(case, [name])
    for name, expression in case.lines:
        for operand in dict.fromkeys(mentioned(expression)):
            lines = [(n, re.sub(rf"\b{name}\b", operand, e)) for n, e in case.lines if n != name]
            outputs = [operand if output == name else output for output in case.outputs]
            yield pruned(dataclasses.replace(case, lines=tuple(lines)), outputs)


def weight(case):
    return len(case.lines) + len(case.outputs)


def shorter(case):
    return sorted((other for other in simpler(case) if weight(other) < weight(case)), key=weight)


def single_calls(case, found):
    for sizes in case.sizes:
        if str(sizes) in found:
            for dynamic in (False, True):
                yield dataclasses.replace(case, sizes=(sizes,), dynamic=dynamic, restarts=())


def shrink(case, found, seconds=25):
    deadline = time.monotonic() + seconds

    def first_failing(candidates):
        for candidate in candidates:
            if time.monotonic() > deadline:
                break
            result = check(candidate)
            if result and result.split()[0] == found.split()[0]:
                return candidate, result
        return None

    best = first_failing(single_calls(case, found)) or (case, found)
    while smaller := first_failing(shorter(best[0])):
        best = smaller
    return best
