"""Plans in AOTAutograd's cache: a hit must behave as tracing again would."""

import os
import pickle
import stat

import pytest
import sympy
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

import dynaxla
from dynaxla.compat import aot_cache, assumptions
from dynaxla.lowering.table import RULES
from tests.helpers import on_xla, value_and_grads

X = torch.linspace(-1, 1, 6).view(2, 3)


def restart():
    torch._dynamo.reset()
    dynaxla.reset_stats()
    counters.clear()


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def test_forward_and_backward_are_served():
    def layer(x):
        return (x @ x.T + torch.tensor([1.0, 2.0])).tanh()

    for expected in (0, 1):
        restart()
        got = value_and_grads(on_xla(layer), X)
        torch.testing.assert_close(got, value_and_grads(layer, X))
        assert (hits(), dynaxla.stats().disk_hits) == (expected, 2 * expected)


def test_a_graph_can_be_retained():
    x = X.clone().requires_grad_()
    for _ in range(2):
        restart()
        loss = on_xla(lambda x: (x @ x.T).tanh().matmul(x).sum())(x)
        first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
        torch.testing.assert_close(first, second)
    assert hits() == 1


def test_other_backends_never_get_our_plans():
    def wave(x):
        return x.sin() * 2

    restart()
    on_xla(wave)(X)
    restart()
    compiler = aot_cache.SerializableAOTDispatchCompiler(aot_cache.OutputCode, lambda *_: 1 / 0)
    rival = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
    with (
        torch._functorch.config.patch(aot_cache._SETTINGS),
        pytest.raises(Exception, match="division by zero"),
    ):
        torch.compile(wave, backend=rival)(X)
    assert counters["aot_autograd"]["autograd_cache_miss"] == 1
    assert torch.compiler.config.cache_key_tag == ""
    assert not torch._functorch.config.bundled_autograd_cache


def test_options_hold_after_a_hit():
    def spectrum(x):
        return torch.linalg.eigvals(x @ x.T).real + 1

    for expected in (0, 1):
        restart()
        torch.compile(spectrum, backend="dynaxla")(X)
        assert hits() == expected and dynaxla.stats().fallback_ops
    restart()
    with pytest.raises(Exception, match="would run in ATen"):
        on_xla(spectrum)(X)


def test_a_fallback_in_backward_is_refused_only_when_it_is_reached(monkeypatch):
    monkeypatch.delitem(RULES, "aten.cos.default")
    for _ in range(2):
        restart()
        y = on_xla(torch.sin)(X.clone().requires_grad_())
        with pytest.raises(dynaxla.FallbackError, match=r"aten\.cos"):
            y.sum().backward()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k: x * k,
        lambda x, k: torch.nn.functional.layer_norm(x, [3], eps=k),
        lambda x, k: torch.nn.functional.layer_norm(x, [3], eps=k) * k,
        lambda x, k: x * k if k > 0.4 else x - k,
    ],
)
def test_no_float_goes_stale(fn):
    for values in ((0.5, 0.25), (0.75, 0.125, 0.5)):
        restart()
        compiled = on_xla(fn, dynamic=True)
        for k in values:
            torch.testing.assert_close(compiled(X, k), fn(X, k))


def test_a_graph_with_a_changing_float_is_served():
    for expected, k in enumerate((0.5, 0.75)):
        restart()
        torch.testing.assert_close(on_xla(lambda x, k: x * k, dynamic=True)(X, k), X * k)
        assert hits() == expected


def test_guards_added_while_tracing_come_back():
    def rows(x):
        return x[:5].sum(0) + x.narrow(0, 0, 2).contiguous().squeeze(0)[0]

    for lengths in ((8, 3), (9, 4, 2, 20)):
        restart()
        compiled = on_xla(rows, dynamic=True)
        for length in lengths:
            x = torch.randn(length, 7)
            torch.testing.assert_close(compiled(x), rows(x))
    assert hits() >= 1


@pytest.mark.slow
def test_a_guard_with_an_or_does_not_cancel_the_others():
    """The plan for 20 % (9 + 1) == 0 must not serve (8, 40), nor keep its plan from the cache."""

    def relative_shift(x):
        n, m = x.shape
        return torch.nn.functional.pad(x, (1, 0)).view(-1, n)[1:].reshape(n, m) * 2

    for shapes, expected in (([(20, 9), (8, 40)], 0), ([(8, 40), (20, 9)], 2)):
        restart()
        compiled = on_xla(relative_shift, dynamic=True)
        for x in map(torch.randn, shapes):
            got, want = value_and_grads(compiled, x), value_and_grads(relative_shift, x)
            torch.testing.assert_close(got, want)
        assert (hits(), dynaxla.stats().graphs) == (expected, 2)


def symbolic_ints(*values):
    env = ShapeEnv(duck_shape=False)
    sources = [torch._dynamo.source.LocalSource(name) for name in "ab"]
    symbols = [
        env.create_symbol(value, source, DimDynamic.DYNAMIC)
        for value, source in zip(values, sources, strict=True)
    ]
    pairs = zip(symbols, values, strict=True)
    return env, [env.create_symintnode(symbol, hint=value) for symbol, value in pairs]


@pytest.mark.parametrize(
    ("condition", "traced", "fitting", "unfitting"),
    [
        (lambda a, b: a % 4 == 0 and bool((a == 3) | (b > 5)), (8, 6), (12, 9), [(7, 6), (8, 5)]),
        (lambda a, b: b % 3 == 0 and a % 2 == 0 and a == b, (6, 6), (12, 12), [(4, 4), (9, 9)]),
        (lambda a, b: a == 2 * b and a < 20, (8, 4), (18, 9), [(9, 4), (20, 10)]),
        (lambda a, b: b == 5 and a > 3, (8, 5), (4, 5), [(3, 5), (8, 6)]),
        (lambda a, b: 24 // (a - b) > 2, (8, 5), (9, 7), [(5, 5), (20, 2)]),
    ],
    ids=["or", "replaced symbol", "multiple and range", "specialized", "zero divisor"],
)
def test_every_kind_of_assumption_is_checked_and_guarded(condition, traced, fitting, unfitting):
    env, ints = symbolic_ints(*traced)
    assert condition(*ints)
    stored = assumptions.made_in(env)
    served, ints = symbolic_ints(*fitting)
    symbols = [number.node.expr for number in ints]
    assert assumptions.adopt(served, stored)
    for values in unfitting:
        refused, _ = symbolic_ints(*values)
        assert not assumptions.adopt(refused, stored) and not refused.guards
        hints = dict(zip(symbols, map(sympy.Integer, values), strict=True))
        assert not all(assumptions._holds(guard.expr, hints) for guard in served.guards)


def test_aliased_inputs_are_traced_for_themselves():
    def bump(a, b):
        a.add_(1)
        return b * 2

    restart()
    on_xla(bump)(torch.zeros(4)[:3], torch.zeros(4)[:3])
    restart()
    base = torch.zeros(4)
    assert on_xla(bump)(base[:3], base[:3]).tolist() == [2, 2, 2]


def test_a_redefined_custom_op_is_traced_again():
    for factor in (2, 3):
        restart()
        with torch.library._scoped_library("plans", "FRAGMENT") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, k=factor: x * k, "CompositeImplicitAutograd")
            torch.testing.assert_close(on_xla(lambda x: torch.ops.plans.scale(x))(X), X * factor)


def test_errors_name_the_line_where_the_code_is_now(tmp_path):
    for line in (2, 12):
        restart()
        scope = {}
        source = "\n" * (line - 2) + "def pick(x, i):\n    return x[i]"
        exec(compile(source, "moving.py", "exec"), scope)
        with pytest.raises(IndexError, match=f"moving.py:{line}"):
            on_xla(scope["pick"])(X, torch.tensor([5]))
    assert dynaxla.stats().disk_hits == 1


def test_only_the_owner_can_read_a_plan(tmp_path):
    on_xla(torch.sin)(X)
    [plan] = tmp_path.glob("torch-cache/aotautograd/*/*")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (plan, plan.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("fault", ["can write", "another user"])
@pytest.mark.parametrize("levels_up", range(4))
def test_no_plan_is_unpickled_from_where_another_user_can_write(
    tmp_path, monkeypatch, levels_up, fault
):
    if fault == "another user" and os.geteuid():
        pytest.skip("only root can give a file away")
    on_xla(torch.sin)(X)
    [plan] = tmp_path.glob("torch-cache/aotautograd/*/*")
    place = [plan, *plan.parents][levels_up]
    os.chown(place, 4321, -1) if fault == "another user" else place.chmod(0o777)
    stored, loads, unpickled = plan.read_bytes(), pickle.loads, []
    monkeypatch.setattr(pickle, "loads", lambda data: unpickled.append(data) or loads(data))
    restart()
    with pytest.warns(dynaxla.DynaxlaWarning, match=fault) as caught:
        torch.testing.assert_close(on_xla(torch.sin)(X), X.sin())
    assert len(caught) == 1 and stored not in unpickled and hits() == 0
    assert list(plan.parent.iterdir()) == [plan] and plan.read_bytes() == stored
