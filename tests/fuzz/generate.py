"""Make a random program that eager accepts."""

import dataclasses
import random
import re

from tests.fuzz.compare import in_eager
from tests.fuzz.programs import Case, memory, mentioned
from tests.fuzz.templates import JUMPS, OFF_GRID, ROUNDS, SCOPE, SUMS, TEMPLATES

FLOATS = ["float32"] * 8 + ["float64", "float64", "bfloat16", "float16"]
OTHERS = ["int64", "int64", "int32", "uint8", "int8", "bool"]
SIZE_RANGES = [(5, 12), (5, 20), (4, 16), (17, 40), (2, 4)]
# Most templates do not fit a given operand's rank or dtype.
TRIALS = 400


def generate(seed):
    rng = random.Random(seed)
    while True:
        case = with_lines(rng, without_lines(rng, seed))
        if computes(case) and in_eager(case):
            return case


def without_lines(rng, seed):
    grad, special, mixed = rng.random() < 0.4, rng.random() < 0.3, rng.random() < 0.5
    base = [rng.choice(["n", "n", "m", "m", 3, 4, 1]) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    base[rng.randrange(len(base))] = "n"
    inputs = []
    for position in range(rng.randint(1, 3)):
        shape = rng.choice([base, base, base[::-1], base[-1:]]) if position else base
        dtype = rng.choice(FLOATS + OTHERS) if mixed else "float32"
        layout = rng.choice(["dense"] * 4 + ["reversed", "gaps"])
        real = "float" in dtype
        inputs.append((tuple(shape), dtype, layout, special and real, grad and real))
    sizes = [{"n": rng.randint(*span), "m": rng.randint(*span)} for span in SIZE_RANGES]
    if rng.random() < 0.25:
        # Tracing at related sizes makes torch assume what the next call breaks.
        m = rng.randint(3, 6)
        sizes[0] = {"n": rng.choice([m, 2 * m, 2 * (m + 1)]), "m": m}
    sizes, dynamic = tuple(sizes[: rng.randint(3, 5)]), rng.choice([True, None])
    restarts = (rng.randrange(1, len(sizes)),) if dynamic and rng.random() < 0.5 else ()
    return Case(seed, tuple(inputs), (), (), sizes, dynamic, restarts)


def with_lines(rng, case):
    calls = [case.values(sizes) for sizes in case.sizes]
    values, lines, length = calls[0], [], rng.randint(4, 15)
    rounded, off_grid = set(), set()
    for _ in range(TRIALS):
        template, kinds = rng.choice(TEMPLATES)
        name, expression = f"v{len(lines)}", fill(rng, template, values)
        operands = set(mentioned(expression))
        if (JUMPS in kinds and operands & rounded) or not extend(calls, name, expression):
            continue
        lines.append((name, expression))
        result = values[name]
        aliases = {other for other, x in values.items() if memory(x) == memory(result)}
        if OFF_GRID in kinds or operands & off_grid:
            off_grid |= aliases
        is_half = any(is_half_precision(values[other]) for other in {name, *operands})
        if ROUNDS in kinds or operands & rounded or is_half or (SUMS in kinds and name in off_grid):
            rounded |= aliases
        if len(lines) == length:
            break
    used = {name for _, expression in lines for name in mentioned(expression)}
    outputs = tuple(name for name, _ in lines if name not in used or rng.random() < 0.15)
    return dataclasses.replace(case, lines=tuple(lines), outputs=outputs)


def is_half_precision(x):
    return x.is_floating_point() and x.itemsize == 2


def extend(calls, name, expression):
    """Add a value to those of each call, if all of them can compute it and it stays small."""
    code = compile(expression, name, "eval")
    try:
        results = [eval(code, SCOPE | values) for values in calls]
    except Exception:
        return False
    if any(result.numel() > 200_000 or result.dim() > 5 for result in results):
        return False
    for values, result in zip(calls, results, strict=True):
        values[name] = result
    return True


def computes(case):
    """Whether each call returns new values, so that XLA has to run."""
    for sizes in case.sizes:
        try:
            values = case.values(sizes)
        except Exception:
            return False
        given = {memory(values[f"x{i}"]) for i in range(len(case.inputs))}
        if not any(values[y].numel() and memory(values[y]) not in given for y in case.outputs):
            return False
    return True


def fill(rng, template, values):
    names = list(values)

    def pick():
        return rng.choice(names[-3:] if rng.random() < 0.6 else names)

    x = pick()
    rank = max(values[x].dim(), 1)
    holes = {
        "X": x,
        "Y": pick(),
        "Z": pick(),
        "D": rng.randrange(-rank, rank),
        "E": rng.randrange(rank),
        "K": rng.randint(1, 3),
        "I": rng.randint(-2, 1),
        "C": rng.choice([0, 1, 2, -1, 0.5, -1.5]),
        "B": rng.random() < 0.5,
        "T": f"torch.{rng.choice(['float32', 'float64', 'int64', 'int32', 'bool'])}",
    }
    return re.sub(r"\b[XYZDEKICBT]\b", lambda hole: str(holes[hole[0]]), template)
