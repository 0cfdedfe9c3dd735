"""A program, with its inputs and the sizes at which it is called."""

import dataclasses
import math
import re

import torch

from tests.fuzz.templates import SCOPE


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    inputs: tuple  # of (shape, dtype, layout, with NaN and inf, requires_grad)
    lines: tuple  # of (name, expression)
    outputs: tuple
    sizes: tuple  # of {symbol: size}, one for each call
    dynamic: bool | None
    restarts: tuple = ()  # the calls before which all but the disk cache is forgotten

    def source(self):
        names = ", ".join(f"x{i}" for i in range(len(self.inputs)))
        body = "".join(f"    {name} = {expression}\n" for name, expression in self.lines)
        return f"def program({names}):\n{body}    return ({', '.join(self.outputs)},)\n"

    def __str__(self):
        settings = ("inputs", "sizes", "dynamic", "restarts")
        return self.source() + " ".join(f"{name}={getattr(self, name)}" for name in settings)

    def function(self):
        scope = dict(SCOPE)
        exec(self.source(), scope)
        return scope["program"]

    def arguments(self, sizes):
        generator = torch.Generator().manual_seed(self.seed)
        return [make_input(generator, sizes, *spec) for spec in self.inputs]

    def values(self, sizes):
        """Every input and intermediate, from eager."""
        values = {f"x{i}": x for i, x in enumerate(self.arguments(sizes))}
        for name, expression in self.lines:
            values[name] = eval(expression, SCOPE | values)
        return values


def make_input(generator, sizes, shape, dtype, layout, special, requires_grad):
    shape, dtype = [sizes.get(dim, dim) for dim in shape], getattr(torch, dtype)
    stored = {"reversed": shape[::-1], "gaps": [*shape[:-1], shape[-1] + 2]}.get(layout, shape)
    x = torch.randint(-8, 9, stored, generator=generator)
    x = (x / 4 if dtype.is_floating_point else x > 0 if dtype is torch.bool else x).to(dtype)
    if special:
        draw = torch.randint(0, 40, stored, generator=generator)
        for number, value in enumerate((math.nan, math.inf, -math.inf)):
            x[draw == number] = value
    if layout == "reversed":
        x = x.permute(*range(x.dim())[::-1])
    return (x[..., 1:-1] if layout == "gaps" else x).detach().requires_grad_(requires_grad)


def mentioned(expression):
    return re.findall(r"\b[xv]\d+\b", expression)


def memory(tensor):
    return tensor.untyped_storage()._cdata
