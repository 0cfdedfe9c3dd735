"""Fit a neural ODE: a PyTorch model and optimizer, trained through JAX's adaptive solver."""

import argparse

import jax.numpy as jnp
import torch
from jax.experimental.ode import odeint

import dynaxla

TIMES = torch.linspace(0, 1, 6)
SPIRAL = torch.tensor([[-0.2, 2.0], [-2.0, -0.2]])


@dynaxla.from_jax
def solve(start, times, weights, *, tolerance):
    """Its gradient is the adjoint method's, as `odeint` defines it."""

    def velocity(y, _time, weights):
        return jnp.tanh(y @ weights["inner"]) @ weights["outer"]

    return odeint(velocity, start, times, weights, rtol=tolerance, atol=tolerance)


class NeuralODE(torch.nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.inner = torch.nn.Parameter(0.3 * torch.randn(2, width))
        self.outer = torch.nn.Parameter(0.1 * torch.randn(width, 2))
        self.scale = torch.nn.Parameter(torch.ones(2))

    def forward(self, start, times):
        weights = {"inner": self.inner, "outer": self.outer}
        return solve(start * self.scale, times, weights, tolerance=1e-4) / self.scale


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model = NeuralODE()
    fast = torch.compile(model, backend="dynaxla", fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    flow = torch.linalg.matrix_exp(TIMES[:, None, None] * SPIRAL)
    for step in range(steps):
        start = torch.randn(32, 2)
        loss = torch.nn.functional.mse_loss(fast(start, TIMES), start @ flow)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}")
    print(dynaxla.stats())


if __name__ == "__main__":
    main()
