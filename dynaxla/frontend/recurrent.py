"""Trace LSTM, GRU and plain RNN layers as loops.

torch would unroll them over the sequence, and in doing so loses the dropout between layers.
Dynamo passes these calls on only under its `allow_rnn` setting.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from dynaxla.compat.scan import scan

Cell = Callable[..., list[Tensor]]
"""From the gates of the input, those of the hidden state, and the state, to the next state."""


def _lstm(of_input: Tensor, of_hidden: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    keep, forget, candidate, show = (of_input + of_hidden).chunk(4, -1)
    c = forget.sigmoid() * c + keep.sigmoid() * candidate.tanh()
    return [show.sigmoid() * c.tanh(), c]


def _gru(of_input: Tensor, of_hidden: Tensor, h: Tensor) -> list[Tensor]:
    (input_reset, input_update, input_new), (reset, update, new) = (
        gates.chunk(3, -1) for gates in (of_input, of_hidden)
    )
    new = (input_new + new * (reset + input_reset).sigmoid()).tanh()
    return [(h - new) * (update + input_update).sigmoid() + new]


def _tanh(of_input: Tensor, of_hidden: Tensor, h: Tensor) -> list[Tensor]:
    return [(of_input + of_hidden).tanh()]


def _relu(of_input: Tensor, of_hidden: Tensor, h: Tensor) -> list[Tensor]:
    return [(of_input + of_hidden).relu()]


def _layer(
    cell: Cell, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """The outputs, and the last state. The inputs' gates take one product, outside the loop."""
    input_weight, hidden_weight, *rest = weights
    input_bias = rest.pop(0) if has_biases else None

    def step(*arguments: Tensor) -> list[Tensor]:
        old, (gates, weight, *others) = arguments[: len(state)], arguments[len(state) :]
        new = cell(gates, F.linear(old[0], weight, others.pop(0) if has_biases else None), *old)
        if projection := others:
            new[0] = F.linear(new[0], *projection)
        new = [part.to(like.dtype) for part, like in zip(new, old, strict=True)]
        return [*new, new[0].clone()]

    gates = F.linear(x, input_weight, input_bias)
    start = [part.clone(memory_format=torch.contiguous_format) for part in state]
    *last, outputs = scan(step, start, [gates], [hidden_weight, *rest])
    return outputs, last


def _network(
    cell: Cell,
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    dtypes: Sequence[torch.dtype],
) -> tuple[Tensor, ...]:
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    directions = 2 if bidirectional else 1
    share, lasts = len(weights) // (layers * directions), []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout) if layer and train and dropout else x, []
        for backwards in range(directions):
            index = layer * directions + backwards
            own, state = weights[index * share : (index + 1) * share], [s[index] for s in states]
            y, last = _layer(cell, x.flip(0) if backwards else x, state, own, has_biases)
            outputs.append(y.flip(0) if backwards else y)
            lasts.append(last)
        x = torch.cat(outputs, -1)
    results = [x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))]
    return tuple(result.to(dtype) for result, dtype in zip(results, dtypes, strict=True))


_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: _tanh,
    torch.rnn_relu: _relu,
}


def make_loops(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        cell = _CELLS.get(node.target) if node.op == "call_function" else None
        # The form for packed sequences has a list where this one has `has_biases`.
        if cell is None or node.kwargs or not isinstance(node.args[3], bool):
            continue
        dtypes = [result.dtype for result in node.meta["example_value"]]
        node.target = functools.update_wrapper(functools.partial(_network, cell), cell)
        node.args = (*node.args, dtypes)
        module.recompile()
