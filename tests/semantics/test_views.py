"""Views and writes through them, with and without functionalization."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import dynaxla
from tests.helpers import assert_same, check, on_xla, slow_except


def aliasing(tensors):
    """Which tensors share a storage, and where each starts in it."""
    addresses = [t.untyped_storage().data_ptr() for t in tensors]
    return [
        (addresses.index(a), t.storage_offset()) for a, t in zip(addresses, tensors, strict=True)
    ]


def check_effects(fn, make_inputs, functionalize, calls=1):
    """Results, their aliasing, and the whole memory behind each input all match eager."""
    fast = on_xla(fn, functionalize=functionalize)
    for call in range(calls):
        outcomes = []
        for run in (fast, fn):
            torch.manual_seed(call)
            inputs = make_inputs(call) if calls > 1 else make_inputs()
            addresses = [x.untyped_storage().data_ptr() for x in inputs]
            outputs = tree_leaves(run(*inputs))
            assert [x.untyped_storage().data_ptr() for x in inputs] == addresses
            memory = [x.new_empty(0).set_(x.untyped_storage()) for x in inputs]
            outcomes.append(([*outputs, *inputs, *memory], aliasing([*inputs, *outputs])))
        assert_same(outcomes[0][0], outcomes[1][0])
        assert outcomes[0][1] == outcomes[1][1]


BASES = {
    "plain": lambda: [torch.randn(4, 6)],
    "transposed": lambda: [torch.randn(6, 4).t()],
    "offset": lambda: [torch.randn(6, 6)[1:5]],
    "stepped": lambda: [torch.randn(5, 13)[1:, 1::2]],
}
VIEWS = {
    "view": lambda x: x.view(2, 2, 6),
    "expand": lambda x: x[1:2].expand(1, 1, 6),
    "select": lambda x: x.select(1, -2),
    "slice": lambda x: x[1:, 1::2],
    "diagonal": lambda x: x.diagonal(1),
    "split": lambda x: x.split([1, 3])[1].unbind(1)[2],
}


@pytest.mark.parametrize("base", slow_except(BASES, "transposed", "stepped"))
def test_writes_through_each_view_of_an_input(base, functionalize):
    def fn(x):
        results = []
        for view in VIEWS.values():
            before = view(x) + 1
            results += [before, view(x).mul_(2), x.sum(0)]
        return results

    check_effects(fn, BASES[base], functionalize)
    assert dynaxla.stats().executions > 0
    assert ("aten.mul_.Tensor" in dynaxla.stats().fallback_ops) != functionalize


@pytest.mark.parametrize("base", ["plain", "transposed"])
def test_writes_through_each_view_of_an_intermediate(base, functionalize):
    def fn(x):
        results = []
        for view in VIEWS.values():
            y = x.cos()
            part = view(y)
            part.add_(3)
            results += [y, part]
        return results

    check_effects(fn, BASES[base], functionalize)


def test_writes_through_tiling_windows_and_strides_of_an_intermediate_stay_in_xla():
    def fn(x):
        y, z = x.cos(), x.sin()
        y.unfold(1, 2, 2)[..., 0].add_(3)
        z.as_strided((3, 2), (1, 6), 2).mul_(2)
        return y, z, z.as_strided((4,), (5,)) * 1

    check(fn, torch.randn(4, 6))
    assert not dynaxla.stats().fallback_ops


def test_explicit_offset_follows_the_storage_when_the_input_moves(functionalize):
    def fn(x):
        before = x.as_strided((2, 2), (1, 3), 6) * 1
        x.as_strided((3,), (2,), 5).add_(10)
        return before, x.as_strided((2,), (1,), 7) * 1

    check_effects(fn, lambda call: [torch.randn(20)[call : call + 12]], functionalize, calls=3)


def test_as_strided_reads_beyond_its_operand(functionalize):
    def fn(x):
        return x[:2].as_strided((5,), (2,)) * 1, (x * 2)[3:].as_strided((2, 2), (1, 2), 1) * 1

    check_effects(fn, lambda: [torch.randn(20)[2:8]], functionalize)


def test_metadata_changed_in_place(functionalize):
    def fn(x):
        y, z = x * 2, x + 1
        y.as_strided_((3, 2), (1, 4), 2).add_(1)
        z.t_().unsqueeze_(0)[0, 1].zero_()
        return y * 1, z

    check_effects(fn, BASES["transposed"], functionalize)


def test_new_empty_strided_and_set(functionalize):
    def fn(x):
        gaps = x.new_empty_strided((4, 6), (1, 5)).copy_(x)
        y, source = x * 2, x * 3
        y.set_(source)
        source.add_(1)
        return gaps, y * 1

    check_effects(fn, BASES["plain"], functionalize)


def test_aliased_inputs(functionalize):
    def fn(a, b):
        a.add_(1)
        total = b.sum()
        b.mul_(total)
        return a * 1

    def overlapping():
        base = torch.randn(4, 4)
        return [base[:3], base.t()[1:]]

    check_effects(fn, overlapping, functionalize)


def test_inputs_swapped_through_a_copy(functionalize):
    def fn(a, b):
        saved = a.clone()
        a.copy_(b)
        b.copy_(saved)

    check_effects(
        lambda a, b: fn(a, b) or a + b, lambda: list(torch.randn(2, 3).unbind()), functionalize
    )


def test_equal_results_do_not_share_memory(functionalize):
    def fn(x):
        y = x + 1
        return y, x + 1, y.clone(), x.clone(), torch.zeros(4), torch.zeros(4), y.t()

    check_effects(fn, BASES["plain"], functionalize, calls=1)
    fast = on_xla(lambda: torch.tensor([1.0, 2.0]), functionalize=functionalize)
    fast().zero_()
    assert fast().tolist() == [1, 2]


def test_training_output_can_be_changed_in_place():
    x = torch.randn(3, 4, requires_grad=True)
    on_xla(lambda x: (x.t() * 2, (x * 3).view(12)))(x)[0].mul_(5).sum().backward()
    assert torch.equal(x.grad, torch.full((3, 4), 10.0))


def test_views_of_bits():
    def fn(x, z):
        ints = x.view(torch.int32) + 1
        parts = torch.view_as_real(z.conj().resolve_conj()) * 1
        return ints, x.view(torch.uint8) + 0, x.view(torch.complex64) * 1, parts, z.conj().imag * 1

    check(fn, torch.randn(2, 4), torch.randn(3, dtype=torch.complex64))


def test_convolution_backward(functionalize):
    def fn(x, weight):
        return F.conv2d(x, weight, stride=2, padding=1).relu_()[:, 1:].mul(2)

    args = torch.randn(2, 3, 7, 6), torch.randn(4, 3, 3, 3)
    check(fn, *args, grad=True, options={"functionalize": functionalize}, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("variable", ["DYNAXLA_FUNCTIONALIZE=0", "XLA_DISABLE_FUNCTIONALIZATION=1"])
def test_environment_turns_functionalization_off(variable, monkeypatch):
    monkeypatch.setenv(*variable.split("="))
    x = torch.ones(3)
    assert on_xla(lambda x: x.add_(x.exp()).log())(x).tolist() == x.log().tolist()
    assert dynaxla.stats().fallback_ops == {"aten.add_.Tensor": 1}
    assert dynaxla.stats().executions == 2


INSTRUCTIONS = {
    "transpose": lambda a, b: a.transpose(0, -1),
    "slice": lambda a, b: a[..., 1::2] if a.shape[-1] > 1 else a,
    "select": lambda a, b: a[-1] if a.ndim > 1 else a[None],
    "diagonal": lambda a, b: a.diagonal() if a.ndim > 1 else a,
    "flatten": lambda a, b: a.flatten(),
    "add_": lambda a, b: a.add_(b.sum().to(a.dtype)),
    "mul_": lambda a, b: a.mul_(-2),
    "fill_": lambda a, b: a[:1].fill_(3),
    "copy_": lambda a, b: a.copy_(b.amax()),
    "double": lambda a, b: a.double(),
    "long": lambda a, b: a.long(),
    "sum": lambda a, b: a.sum(-1, keepdim=True),
    "negate": lambda a, b: -a,
}
programs = st.lists(
    st.tuples(st.sampled_from(sorted(INSTRUCTIONS)), st.integers(0, 9), st.integers(0, 9)),
    min_size=3,
    max_size=9,
)


@pytest.mark.slow
@settings(max_examples=40)
@given(programs, st.booleans(), st.booleans())
def test_random_programs(program, transposed, functionalize):
    def fn(x):
        values = [x, x + 1]
        for name, first, second in program:
            values.append(
                INSTRUCTIONS[name](values[~first % len(values)], values[second % len(values)])
            )
        return values

    def make_inputs():
        x = torch.randint(-4, 5, (3, 4, 5)).float()[1:]
        return [x.transpose(1, 2) if transposed else x]

    torch._dynamo.reset()
    check_effects(fn, make_inputs, functionalize)
