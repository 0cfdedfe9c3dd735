import json

import jax.numpy as jnp
import pytest
import torch
from click.testing import CliRunner

import dynaxla
from dynaxla.cli.main import main
from dynaxla.compiler.build import ExecutableBuilder
from dynaxla.lowering import table
from tests.helpers import check, on_xla

aten, close = torch.ops.aten, torch.testing.assert_close


@torch.library.custom_op("interop::centre", mutates_args=())
def centre(x: torch.Tensor, scale: float = 1.0, *, axis: int = 0) -> list[torch.Tensor]:
    return [(x - x.mean(axis, keepdim=True)) * scale, x.argmax(axis)]


@centre.register_fake
def _(x, scale=1.0, *, axis=0):
    return [torch.empty_like(x), x.argmax(axis)]


def jax_centre(x, scale, *, axis):
    return (x - x.mean(axis, keepdims=True)) * scale, x.argmax(axis)


@pytest.fixture(autouse=True)
def only_our_rules():
    yield
    for name in list(table.USER_RULES):
        dynaxla.register_lowering(name, None)
    table.EVER_REPLACED.clear()


def model(x):
    centred, positions = centre(x.sin(), 2.0, axis=1)
    return centred + 1, positions, centre(x)[0]


def test_a_custom_op_joins_the_executable_at_every_size():
    assert dynaxla.register_lowering(centre)(jax_centre) is jax_centre
    fast = on_xla(model, verify=True)
    for columns in (3, 5, 6):
        x = torch.randn(2, columns)
        close(fast(x), model(x))
    assert (dynaxla.stats().graphs, dynaxla.stats().executions) == (2, 3)
    close(dynaxla.export(model, (x,))(x), model(x))
    listed = json.loads(CliRunner().invoke(main, ["ops", "interop::centre", "--json"]).output)
    assert [each["status"] for each in listed] == ["lowered"]
    assert "jax_centre" in listed[0]["how"]


def test_ops_imports_the_module_that_registers_a_rule(tmp_path):
    file = tmp_path / "rules.py"
    file.write_text("import dynaxla, jax\ndynaxla.register_lowering('aten::sin', jax.numpy.cos)")
    run = CliRunner().invoke
    assert (
        "JAX function cos" in run(main, ["ops", "--import", str(file), "aten.sin.default"]).output
    )
    assert "cannot import absent" in run(main, ["ops", "--import", "absent"]).output


def test_an_aten_op_follows_its_latest_rule():
    fast, x, state = on_xla(lambda x: x.sin() + 1), torch.randn(3), {"factor": 2}
    close(fast(x), x.sin() + 1)
    for offset in (10, 20):
        dynaxla.register_lowering(aten.sin, lambda x, offset=offset: x * state["factor"] + offset)
        close(fast(x), x * 2 + offset + 1)
    state["factor"] = 3
    close(fast(x), x * 3 + 21)
    with pytest.raises(dynaxla.VerificationError, match=r"aten\.sin"):
        on_xla(lambda x: x.sin(), verify=True)(x)
    dynaxla.register_lowering(aten.sin, None)
    close(fast(x), x.sin() + 1)


def test_arguments_that_the_function_lacks_must_have_their_defaults():
    dynaxla.register_lowering(aten.add.Tensor, lambda x, y: x + y)
    dynaxla.register_lowering(aten.block_diag, lambda xs: jnp.zeros((4, 4)) + xs[1][0, 0])
    x = torch.randn(2, 2)
    check(lambda x, y: (x + 2, y + y), x, x.double(), grad=True)
    close(on_xla(torch.block_diag)(x, x * 2), (2 * x[0, 0]).expand(4, 4))
    with pytest.raises(Exception, match="does not take alpha"):
        on_xla(lambda x: x.add(x, alpha=2))(x)


@pytest.mark.parametrize(
    ("rule", "found"),
    [
        (lambda x: (x[:1], x.argmax(0)), r"float32\[1, 3\]"),
        (lambda x: (x.astype(jnp.float16), x.argmax(0)), r"float16\[2, 3\]"),
        (lambda x: x, r"float32\[2, 3\] for"),
    ],
)
def test_a_wrong_result_names_the_op(rule, found):
    dynaxla.register_lowering(centre, rule)
    with pytest.raises(Exception, match=rf"{found}.*interop\.centre.*traced as float32\[2, 3\], "):
        on_xla(centre)(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (torch.sin, "is not an op"),
        ("absent::op", "is not an op"),
        (aten.add_.Tensor, "writes to an argument"),
        (aten.permute, "no new tensor"),
        (aten.rand_like.default, "generator"),
        (aten.softmax.int, "rewrites it into other ops"),
    ],
)
def test_what_cannot_have_a_rule_is_refused(op, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        dynaxla.register_lowering(op, jnp.sin)


def test_a_rule_registered_before_backward_never_reaches_a_later_run():
    for has_rule in (True, False):
        torch._dynamo.reset()
        fast = on_xla(lambda x: x.sin(), dynamic=True, shapes="exact", cache=True)
        fast(torch.zeros(3, requires_grad=True)).sum().backward()
        y = fast(x := torch.zeros(4, requires_grad=True))
        if has_rule:
            dynaxla.register_lowering(aten.cos, lambda x: x * 0)
        y.sum().backward()
        dynaxla.register_lowering(aten.cos, None)
    assert x.grad.tolist() == [1] * 4 and dynaxla.stats().disk_hits == 3


def test_a_rule_registered_during_a_compilation_never_reaches_a_later_run(monkeypatch):
    lower = ExecutableBuilder.lower

    def with_a_brief_rule(*arguments):
        dynaxla.register_lowering(aten.cos, lambda x: x * 0)
        module = lower(*arguments)
        dynaxla.register_lowering(aten.cos, None)
        return module

    with monkeypatch.context() as patch:
        patch.setattr(ExecutableBuilder, "lower", with_a_brief_rule)
        assert on_xla(torch.cos, cache=True)(torch.zeros(1)).item() == 0
    torch._dynamo.reset()
    assert on_xla(torch.cos, cache=True)(torch.zeros(1)).item() == 1
