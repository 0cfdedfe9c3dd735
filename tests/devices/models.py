"""A small transformer whose layers can be split over a mesh."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, VOCABULARY, BLOCKS = 32, 4, 50, 2
TENSOR_PARALLEL = {
    "*.[qkv].weight": ("model", None),
    "*up.weight": ("model", None),
    "*out.weight": (None, "model"),
    "*down.weight": (None, "model"),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        y = self.first(x)
        heads = (f(y).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Transformer(nn.Module):
    def __init__(self, blocks=BLOCKS):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))

    def forward(self, ids):
        return self.blocks(self.embed(ids))


def tokens(batch, length):
    return torch.randint(VOCABULARY, (batch, length))


def gradients(model, call, *args):
    output = call(*args)
    cotangent = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return output, torch.autograd.grad(output, list(model.parameters()), cotangent)
