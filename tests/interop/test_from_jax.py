"""JAX functions inside torch, against the same function written in torch."""

import dataclasses
import functools
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas

import dynaxla
from tests.helpers import on_xla, value_and_grads

close = torch.testing.assert_close


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Box:
    value: object
    power: int = 2


def layer(xp, weights, x, ids, nothing, *, scale=1.0, box=None, name="tanh"):
    assert nothing is None
    y = getattr(xp, name)(x @ weights["w"] + weights["more"][0]) * scale + box.value**box.power
    return {"z": y, "a": Pair(y[ids].sum(0), ids + 2**40), "none": None, "box": Box([y > 0], None)}


jax_layer = dynaxla.from_jax(functools.partial(layer, jnp))


def around(inner):
    def model(x, w, b, ids, scale):
        weights = {"w": w, "more": [b]}
        result = inner(weights, x.sin().T, ids, None, scale=scale, box=Box(b.cos(), 3))
        return result, list(result), result["z"].exp().sum() + result["a"].first

    return model


def arguments(rows):
    return torch.randn(4, rows), torch.randn(4, 3), torch.randn(3), torch.tensor([1, 0, 1]), 2.0


def agree(got, want):
    ((tree, keys, total), grads), ((want_tree, want_keys, want_total), want_grads) = got, want
    assert keys == want_keys
    assert type(tree["a"]) is Pair
    close(tree.pop("box").value, want_tree.pop("box").value)
    close((tree, total, grads), (want_tree, want_total, want_grads), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_trees_constants_and_gradients_without_dynaxla(backend):
    model, args = around(jax_layer), arguments(5)
    model = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    want = value_and_grads(around(functools.partial(layer, torch)), *args)
    agree(value_and_grads(model, *args), want)
    assert dynaxla.stats().executions == 0


def test_one_executable_each_way_and_one_graph_for_changing_sizes():
    fast, reference = on_xla(around(jax_layer)), around(functools.partial(layer, torch))
    for args in (arguments(5), arguments(6), arguments(7)):
        agree(value_and_grads(fast, *args), value_and_grads(reference, *args))
    stats = dynaxla.stats()
    assert (stats.graphs, stats.executions, stats.fallback_ops) == (2, 6, {})


WIDTH_FOUR = np.arange(8, dtype=np.float32).reshape(4, 2)


def test_result_sizes_follow_the_operands_and_padding_is_never_seen():
    @dynaxla.from_jax
    def reshaping(x, y):
        both = jnp.concatenate([x + y, x[1:]])
        return (both @ WIDTH_FOUR).reshape(-1) - x.mean(), x[: x.shape[0] // 2], x.shape[0]

    @dynaxla.from_jax
    def unrolled(x):
        return tuple(x[row] * row for row in range(len(x)))

    fast = on_xla(lambda x, y: reshaping(x + 1, y), dynamic=True, buckets=[16])
    for rows in (6, 9, 11):
        x, y = torch.randn(rows, 4), torch.randn(rows, 4)
        flat = (torch.cat([x + 1 + y, x[1:] + 1]) @ torch.tensor(WIDTH_FOUR)).flatten()
        want = flat - (x + 1).mean(), x[: rows // 2] + 1, torch.tensor(rows, dtype=torch.int32)
        close(fast(x, y), want, rtol=1e-5, atol=1e-5)
    assert dynaxla.stats().graphs == 1
    # JAX cannot trace the first with a symbol, and traces the second wrongly for five rows.
    by_length = dynaxla.from_jax(lambda x: x / len(x))
    special = dynaxla.from_jax(lambda x: x[:2] if x.shape[0] == 5 else x)
    fast = on_xla(lambda x: special(by_length(x)), dynamic=True)
    for rows, graphs in ((6, 2), (7, 2), (5, 3)):
        close(fast(x[:rows]), (x[:rows] / rows)[: 2 if rows == 5 else rows])
        assert dynaxla.stats().graphs == graphs
    fast = on_xla(unrolled, dynamic=True)
    for rows in (2, 3):
        close(fast(x[:rows]), tuple(x[row] * row for row in range(rows)))


def scaled_by(factor):
    return lambda x: x * factor


def test_from_jax_inside_a_compiled_function():
    gains = np.ones(2, np.float32)

    def model(x, factor, function):
        @dynaxla.from_jax
        def inner(y, shift=1):
            return jnp.sin(y) * gains * factor + shift

        partial = dynaxla.from_jax(functools.partial(jnp.sum, axis=0))
        return partial(dynaxla.from_jax(function)(inner(x))) + dynaxla.from_jax(jnp.cos)(x)

    fast, x = on_xla(model), torch.randn(3, 2)
    for factor, other in ((2, 5.0), (3, 5.0), (3, 7.0)):
        close(fast(x, factor, scaled_by(other)), ((x.sin() * factor + 1) * other).sum(0) + x.cos())
    gains[:] = 0
    close(fast(x, 3, scaled_by(7.0)), 21 + x.cos())
    assert dynaxla.stats().executions == 4


SHIFT = 1.0


def _add_shift(carry, _):
    return carry + SHIFT, None


def test_a_changed_constant_never_gets_the_old_executable(monkeypatch):
    table, traces = np.ones(3, np.float32), []

    class Config:
        gain = 1.0

    @dynaxla.from_jax
    def function(x):
        traces.append(x.shape)
        return jax.lax.scan(_add_shift, x * table * Config.gain, length=2)[0]

    fast, x = on_xla(lambda x: function(x) + 1), torch.randn(3)
    changes = [
        lambda: None,
        lambda: table.__setitem__(1, 5),
        lambda: monkeypatch.setitem(globals(), "SHIFT", 4.0),
        lambda: setattr(Config, "gain", -2.0),
    ]
    for change in changes:
        change()
        want = x * torch.tensor(table) * Config.gain + 2 * SHIFT
        for _ in range(2):
            close((fast(x), function(x)), (want + 1, want))
    assert (len(traces), dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits) == (4, 4, 0)


def test_the_key_holds_what_the_function_computes_and_not_its_name():
    def twice(x):
        return x * 2.0

    x = torch.randn(3)
    for function, factor in ((scaled_by(3.0), 3), (scaled_by(4.0), 4), (twice, 2), (twice, 2)):
        torch._dynamo.reset()
        close(on_xla(dynaxla.from_jax(function))(x), x * factor)
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits) == (3, 1)


SCRIPT = """
import jax, torch, dynaxla
from jax._src import xla_bridge
function = dynaxla.from_jax(lambda x: jax.numpy.linalg.inv(x) * 2.0)
x = torch.eye(2) * 4
print(torch.compile(lambda x: function(x + 0) + 1, backend="dynaxla")(x)[0, 0].item())
print(dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits, bool(xla_bridge._backends))
"""


@pytest.mark.slow
def test_a_second_process_loads_it_and_never_starts_a_backend_of_jax(capsys):
    exec(SCRIPT, {"__name__": "__main__"})
    assert capsys.readouterr().out.split()[:3] == ["1.5", "1", "0"]
    script = f"import torch; torch.set_num_threads({torch.get_num_threads()})\n{SCRIPT}"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout.split() == ["1.5", "0", "1", "False"], child.stderr


def test_dtypes_survive_and_the_users_settings_do_not_matter():
    @dynaxla.from_jax
    def mixed(x, half, ids):
        noise = jax.random.normal(jax.random.key(0), (3,))
        return x @ x + jnp.ones(3), half * 2, ids * 3, noise, jnp.full(2**22, x[0, 0]).sum()

    precise = dynaxla.from_jax(lambda x: x + 0.1)

    def model(x, half, ids, double):
        return *mixed(x, half, ids), precise(double)

    x, half, ids = torch.rand(3, 3), torch.randn(3).bfloat16(), torch.tensor([2**50 + 1])
    double = torch.tensor([1 + 2**-40], dtype=torch.float64)
    noise = torch.tensor(np.array(jax.random.normal(jax.random.key(0), (3,))))
    want = x @ x + 1, half * 2, ids * 3, noise, x[0, 0] * 2**22, double + 0.1
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("BF16_BF16_F32"),
        jax.default_device(jax.devices()[0]),
        jax.default_prng_impl("rbg"),
        jax.numpy_rank_promotion("raise"),
        jax.disable_jit(),
        jax.set_mesh(jax.make_mesh((1,), ("x",))),
    ):
        close(on_xla(model)(x, half, ids, double), want)
        assert jax.config.jax_enable_x64
        assert jax.config.jax_default_matmul_precision == "BF16_BF16_F32"
    got = model(x, half, ids, double)
    close(got, want)
    assert got[-1].item() == want[-1].item()
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_pallas_kernel_with_its_own_gradient():
    def kernel(x, y, result):
        result[...] = x[...] * y[...]

    def product(x, y):
        block = pallas.BlockSpec((2, 4), lambda row: (row, 0))
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(
            kernel, shape, grid=len(x) // 2, in_specs=[block] * 2, out_specs=block, interpret=True
        )(x, y)

    square = jax.custom_vjp(lambda x: product(x, x))
    square.defvjp(lambda x: (product(x, x), x), lambda x, g: (7 * product(x, g),))
    function = dynaxla.from_jax(square)
    fast = on_xla(lambda x: function(x + 1).sum())
    for rows in (4, 6):
        x = torch.randn(rows, 4)
        close(value_and_grads(fast, x), (((x + 1) ** 2).sum(), (3.5 * (x + 1),)))
    assert dynaxla.stats().executions == 4


def test_autograd_in_full():
    function = dynaxla.from_jax(lambda x, z: (x**3 * jnp.abs(z), z * z * x))
    x = torch.randn(2, dtype=torch.float64, requires_grad=True)
    z = torch.randn(2, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(function, (x, z))
    cube = dynaxla.from_jax(lambda x: (x**3).sum())
    assert torch.autograd.gradgradcheck(cube, (x,))
    rows = torch.randn(3, 2)
    close(torch.func.vmap(torch.func.grad(cube), in_dims=1)(rows), 3 * rows.T**2)
    close(on_xla(torch.func.vmap(cube))(rows), (rows**3).sum(1))


def test_results_and_operands_without_a_gradient():
    @dynaxla.from_jax
    def function(x, limit):
        steps = jax.lax.while_loop(lambda n: n < limit, lambda n: n + limit / 4, 0.0)
        return x * steps + jax.lax.stop_gradient(x), jnp.sqrt(x), x.argmax()

    for run in (function, on_xla(lambda x, limit: (function(x, limit)[0], None, x.argmax()))):
        x = torch.zeros(2, requires_grad=True)
        used, _, position = run(x, torch.tensor(2.0))
        used.sum().backward()
        close(x.grad, torch.full((2,), 2.0))
        assert not position.requires_grad


def test_verify_and_export():
    function = dynaxla.from_jax(lambda x: {"y": jax.nn.softmax(x, axis=0)})

    def model(x):
        return function(x * 2)["y"] + 1

    x = torch.randn(3, 2)
    close(on_xla(model, verify=True)(x), (x * 2).softmax(0) + 1)
    shapes = [{0: torch.export.Dim("rows", max=8)}]
    with pytest.warns(UserWarning, match="takes only rows in"):
        bundle = dynaxla.export(model, (x,), dynamic_shapes=shapes, buckets=[3, 5])
    x = torch.randn(5, 2)
    close(bundle(x), (x * 2).softmax(0) + 1)
    with pytest.raises(dynaxla.FallbackError, match="kernel that only jaxlib has"):
        dynaxla.export(dynaxla.from_jax(jnp.linalg.inv), (torch.eye(2),))


def test_errors_name_their_cause():
    with pytest.raises(TypeError, match="takes a function, not int"):
        dynaxla.from_jax(3)
    with pytest.raises(TypeError, match="incompatible shapes"):
        dynaxla.from_jax(jnp.add)(torch.ones(2), torch.ones(3))
    with pytest.raises(NotImplementedError, match="calls back into Python"):
        dynaxla.from_jax(lambda x: jax.pure_callback(np.sin, x, x))(torch.ones(2))
