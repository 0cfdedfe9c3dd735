"""Kinds of fault that users of torch.compile backends meet in practice.

Eager PyTorch is the reference. Random tests check properties (fresh, repeatable,
the same mask forward and backward), not eager's exact numbers. Set BACKEND to run
the cases against another backend; all of them pass with BACKEND=aot_eager.
"""

import copy
import gc
import os
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dynaxla

BACKEND = os.environ.get("BACKEND", "dynaxla")
DATA_DEPENDENT = {
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
}
INF = float("inf")
NAN = float("nan")


def build(fn, fullgraph=True, fallback="error", **options):
    """Compile as one graph without fallbacks, so eager cannot stand in unnoticed."""
    if BACKEND == "dynaxla":
        options["options"] = {"fallback": fallback}
    return torch.compile(fn, backend=BACKEND, fullgraph=fullgraph, **options)


def assert_xla_ran(at_least):
    """Where graph breaks are allowed, Dynamo could leave everything to eager."""
    assert BACKEND != "dynaxla" or dynaxla.stats().executions >= at_least


def close(got, want, rtol=1e-4, atol=1e-5):
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def exact(got, want):
    close(got, want, rtol=0, atol=0)


def no_retrace():
    return torch._dynamo.config.patch(error_on_recompile=True)


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def value_and_grads(fn, *args):
    """Run fn on fresh leaves and backpropagate an uneven cotangent."""
    args = [a.clone().requires_grad_(a.is_floating_point()) for a in args]
    out = fn(*args)
    out.backward(torch.linspace(0.5, 1.5, out.numel()).view(out.shape))
    return out.detach(), [a.grad for a in args if a.requires_grad]


def check_rejects(error, fn, good, *bad):
    """Bad arguments raise eager's type of error; good ones work before and afterwards."""
    fast = build(fn)
    close(fast(*good), fn(*good))
    for args in bad:
        with pytest.raises(error):
            fn(*args)
        with pytest.raises(error) as caught:
            fast(*args)
        assert caught.type is error
    close(fast(*good), fn(*good))


# Views, strides and mutation


def test_result_of_permuted_input_has_eager_strides():
    """A pointwise result keeps the memory order of its permuted operand."""

    def fn(x):
        return x.permute(2, 0, 1).exp()

    x = torch.randn(3, 4, 5)
    got, want = build(fn)(x), fn(x)
    close(got, want)
    assert got.stride() == want.stride()
    assert not got.is_contiguous()


def test_inplace_update_stays_in_the_callers_storage():
    """Chained in-place ops write to the memory that an older view still sees."""

    def fn(total, delta):
        return total.mul_(0.5).add_(delta)

    fast = build(fn)
    total, delta = torch.randn(4, 6), torch.randn(4, 6)
    want, row, address = total.clone(), total[2], total.data_ptr()
    for _ in range(3):
        out = fast(total, delta)
        fn(want, delta)
        assert out.data_ptr() == total.data_ptr() == address
        close(total, want)
        close(row, want[2])


def test_neutral_arithmetic_returns_new_memory():
    """Multiplying by one or subtracting zero must not hand back the input."""

    def fn(x):
        return x * 1.0, x - 0

    x = torch.randn(64)
    before = x.clone()
    first, second = build(fn)(x)
    first.fill_(7.0)
    exact(x, before)
    exact(second, before)


def test_windows_of_one_buffer_are_read_at_their_own_offset():
    """Same-shaped slices at odd, unaligned offsets each give their own values."""

    def fn(window):
        return window[1:] - 2 * window[:-1]

    fast, signal = build(fn), torch.randn(64)
    for start in (0, 1, 7, 16, 33):
        window = signal[start : start + 12]
        close(fast(window), fn(window))


def test_returned_broadcast_is_a_view_of_the_input():
    """An expanded output has stride zero and follows later writes to its base."""

    def fn(x):
        return x[:, None].expand(-1, 6), x.sum()

    x = torch.randn(4)
    got, want = build(fn)(x), fn(x)
    close(got, want)
    assert got[0].stride() == want[0].stride()
    assert shares_memory(got[0], x)
    x.neg_()
    exact(got[0], want[0])


def test_snapshot_is_taken_before_the_source_changes():
    """Saving one input into another and then scaling it saves the old values."""

    def fn(previous, current):
        previous[:] = current[:]
        current.mul_(3)

    got = [torch.zeros(5, 3), torch.randn(5, 3)]
    want = copy.deepcopy(got)
    build(fn)(*got)
    fn(*want)
    close(got, want)


def test_attention_module_output_can_be_viewed():
    """The reshapes that follow attention work whatever layout it produces."""
    layer = nn.MultiheadAttention(12, 3, bias=False, batch_first=True).eval()

    def fn(query, memory):
        return layer(query, memory, memory, need_weights=False)[0]

    query, memory = torch.randn(2, 5, 12), torch.randn(2, 7, 12)
    with torch.no_grad():
        got, want = build(fn)(query, memory), fn(query, memory)
    close(got, want)
    assert got.stride() == want.stride()


# Parameters, buffers and optimizers


def test_weights_loaded_after_the_first_eval_call_are_used():
    """Inference does not keep the weights it saw while compiling."""
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).eval()
    fast, x = build(model), torch.randn(3, 5)
    with torch.no_grad():
        for _ in range(3):
            close(fast(x), model(x))
            state = model.state_dict()
            model.load_state_dict({k: torch.randn_like(v) for k, v in state.items()})


def test_write_through_data_reaches_both_tied_layers():
    """A write through .data bumps no version counter and must still be seen."""
    model = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 6))
    model[1].weight.data = model[0].weight.data.t()
    fast, x = build(model), torch.randn(4, 6)
    with torch.no_grad():
        close(fast(x), model(x))
        model[0].weight.data[1] += 2.0
        close(fast(x), model(x))


def test_module_converted_to_float64_after_a_training_step():
    """Changing a module's dtype after forward and backward takes effect."""
    model = nn.Linear(4, 3)
    fast, x = build(model), torch.randn(5, 4)
    fast(x).sum().backward()
    model.double()
    close(fast(x.double()), model(x.double()), rtol=1e-12, atol=1e-12)


def test_batch_norm_statistics_carry_from_train_to_eval():
    """Running statistics advance once per call and are used in eval mode."""
    model = nn.BatchNorm1d(3)
    reference = copy.deepcopy(model)
    fast = build(model)
    for _ in range(3):
        x = torch.randn(4, 3) * 3 + 1
        close(fast(x), reference(x))
    close(model.state_dict(), reference.state_dict())
    model.eval()
    reference.eval()
    close(fast(x), reference(x))


def test_fixed_size_cache_serves_a_second_sequence():
    """A cache cleared outside the graph holds nothing of the first sequence."""

    def step(cache, position, token):
        cache.index_copy_(0, position, token)
        return (token @ cache.t()).softmax(-1) @ cache

    fast = build(step)
    got, want = torch.zeros(6, 4), torch.zeros(6, 4)
    for length in (5, 3):
        got.zero_()
        want.zero_()
        for index in range(length):
            args = torch.tensor([index]), torch.randn(1, 4)
            close(fast(got, *args), step(want, *args))
        exact(got, want)


def test_compiled_optimizer_follows_a_decaying_learning_rate():
    """Each compiled momentum step uses the rate the scheduler has just set."""
    start, grads = torch.randn(3, 4), torch.randn(4, 3, 4)

    def train(wrap):
        weight = nn.Parameter(start.clone())
        optimizer = torch.optim.SGD([weight], lr=torch.tensor(0.5), momentum=0.8)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = wrap(lambda: optimizer.step())
        for grad in grads:
            weight.grad = grad.clone()
            step()
            schedule.step()
        return weight.detach(), optimizer.state[weight]["momentum_buffer"]

    close(train(lambda f: build(f, fullgraph=False)), train(lambda f: f))
    assert_xla_ran(at_least=len(grads))


# Symbolic and data-dependent shapes


def test_masked_attention_is_not_retraced_for_each_length():
    """Lengths that are and are not multiples of eight share one traced graph."""

    def fn(x, keep):
        return F.scaled_dot_product_attention(x, x, x, keep[:, None, None, :])

    def inputs(length):
        x = torch.randn(2, 3, length, 4)
        keep = torch.arange(length) < torch.tensor([[length], [length - 2]])
        torch._dynamo.mark_dynamic(x, 2)
        torch._dynamo.mark_dynamic(keep, 1)
        return x, keep

    fast = build(fn)
    fast(*inputs(5))
    with no_retrace():
        for length in (7, 8, 9, 16):
            args = inputs(length)
            close(fast(*args), fn(*args))


def test_sizes_are_returned_as_python_integers():
    """A graph may return integers computed from sizes next to its tensors."""

    def fn(x):
        return x.shape[0] * 3 - 1, x.sum(0), x.numel() // 2

    fast = build(fn, dynamic=True)
    for rows in (3, 8, 5):
        x = torch.randn(rows, 7)
        got = fast(x)
        close(got, fn(x))
        assert type(got[0]) is type(got[2]) is int


def test_tensor_built_from_sizes_and_items():
    """torch.tensor accepts symbolic sizes and scalars read from tensors."""

    def fn(x, count):
        return torch.tensor([[x.shape[0], count.item()], [x.shape[1] * 2, -1]])

    with torch._dynamo.config.patch(**DATA_DEPENDENT):
        fast = build(fn, dynamic=True)
        for rows, count in ((3, 11), (6, -4), (4, 2**40)):
            args = torch.empty(rows, 5), torch.tensor([count])
            exact(fast(*args), fn(*args))


def test_broadcast_to_the_number_of_matches():
    """A size taken from nonzero drives expand, for none, one and all matches."""

    def fn(scores, row):
        hits = (scores > 0).nonzero()
        return row.expand(hits.shape[0], -1) + hits

    row = torch.randn(1, 3)
    with torch._dynamo.config.patch(**DATA_DEPENDENT):
        fast = build(fn)
        for shift in (3.5, 0.5, -1.0, 9.0):
            scores = torch.arange(6.0) - 5 + shift
            close(fast(scores, row), fn(scores, row))


def test_split_by_lengths_held_in_a_tensor():
    """Ragged pieces, empty ones included, give eager's values and gradients."""

    def fn(x, lengths):
        pieces = x.split(lengths.tolist())
        return torch.stack([piece.square().sum(0) for piece in pieces])

    x = torch.randn(9, 2)
    with torch._dynamo.config.patch(**DATA_DEPENDENT):
        fast = build(fn)
        for lengths in ([2, 3, 4], [0, 8, 1], [9, 0, 0]):
            args = x, torch.tensor(lengths)
            close(value_and_grads(fast, *args), value_and_grads(fn, *args))


def test_unbacked_batch_first_seen_with_one_row():
    """Tracing an unbacked dimension at size one does not pin it to one."""

    def fn(x):
        return (x + 1).sum(0), x * x.shape[0]

    def batch(rows):
        x = torch.randn(rows, 3)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        return x

    fast = build(fn)
    x = batch(1)
    close(fast(x), fn(x))
    with no_retrace():
        for rows in (6, 0, 2):
            x = batch(rows)
            close(fast(x), fn(x))


# Python scalars and NumPy


def test_changing_float_argument_is_not_retraced():
    """A float that varies becomes an input of one traced graph."""

    def fn(x, temperature):
        return (x / temperature).softmax(-1)

    x = torch.randn(2, 5)
    with torch._dynamo.config.patch(specialize_float=False):
        fast = build(fn)
        for temperature in (0.7, 1.3):
            close(fast(x, temperature), fn(x, temperature))
        with no_retrace():
            for temperature in (0.2, 2.5, 40.0):
                close(fast(x, temperature), fn(x, temperature))


def test_float_that_cannot_become_an_input_is_never_stale():
    """A float used both in arithmetic and as an op attribute is always current."""

    def fn(x, slope):
        return F.leaky_relu(x, slope) + slope

    fast, x = build(fn), torch.linspace(-2, 2, 9)
    for slope in (0.1, 0.2, 0.4, 0.2):
        close(fast(x, slope), fn(x, slope))


def test_numpy_code_continues_after_a_graph_break():
    """Arrays cross a graph break and come back as float64 NumPy arrays."""
    pause = torch.compiler.disable(lambda: None)

    def fn(samples):
        centred = samples - samples.mean()
        pause()
        return np.cumsum(centred * centred)

    samples = np.linspace(0.1, 1.7, 10)
    got = build(fn, fullgraph=False)(samples)
    assert_xla_ran(at_least=2)
    assert isinstance(got, np.ndarray)
    close(got, fn(samples), rtol=1e-12, atol=1e-12)


# Randomness


def test_dropout_mask_is_new_on_every_call():
    """Repeated calls draw different masks with the right rate and scale."""
    fast, x = build(nn.Dropout(0.75)), torch.ones(4096)
    outputs = [fast(x) for _ in range(3)]
    for index, out in enumerate(outputs):
        close(out.unique(), torch.tensor([0.0, 4.0]))
        assert 0.2 < (out != 0).float().mean() < 0.3
        assert not torch.equal(out, outputs[index - 1])


def test_manual_seed_replays_the_compiled_draws():
    """Reseeding repeats a run exactly, including the call that compiled."""
    fast, x = build(lambda t: t + torch.randn_like(t)), torch.zeros(32)

    def run(seed):
        torch.manual_seed(seed)
        return torch.stack([fast(x), fast(x)])

    first = run(5)
    exact(run(5), first)
    assert not torch.equal(run(6), first)


def test_checkpointed_dropout_uses_one_mask_in_both_passes():
    """Recomputation in backward reuses the mask that forward applied."""

    def block(x):
        return F.dropout(x, 0.5).square()

    fast = build(lambda x: checkpoint(block, x, use_reentrant=False))
    for _ in range(2):
        x = (torch.rand(256) + 1).requires_grad_()
        out = fast(x)
        out.sum().backward()
        kept = out.detach() != 0
        assert 64 < kept.sum() < 192
        close(x.grad, 8 * x.detach() * kept)


def test_private_python_generator_follows_its_seed():
    """A random.Random made inside the function gives eager's numbers."""

    def fn(x, seed):
        source = random.Random(seed)
        return x * source.randint(2, 1000) + source.uniform(0, 1)

    fast, x = build(fn, dynamic=False), torch.randn(4)
    for seed in (3, 3, 8, 21):
        close(fast(x, seed), fn(x, seed))


# Data types


def test_64_bit_values_are_not_narrowed():
    """Large int64 values and small float64 differences survive."""

    def fn(ids, times):
        return ids * 3 + torch.arange(3), (times - 1.0) * 1e12

    ids = torch.tensor([2**31, 2**53 + 1, -(2**60) - 7])
    times = 1.0 + torch.tensor([1e-12, 3e-12], dtype=torch.float64)
    got, want = build(fn)(ids, times), fn(ids, times)
    exact(got[0], want[0])
    close(got[1], want[1], rtol=1e-9, atol=0)


def test_scalars_do_not_widen_bfloat16():
    """Python numbers and 0-dim tensors leave bfloat16 alone; vectors widen it."""

    def fn(x, scalar, vector):
        return x * 0.25, x * scalar, x * vector

    x = torch.randn(6).bfloat16()
    args = x, torch.tensor(2.0, dtype=torch.float64), torch.full((1,), 2.0)
    exact(build(fn)(*args), fn(*args))


def test_explicit_cast_to_bfloat16_really_rounds():
    """A narrowing cast is not optimised away when the value is widened again."""

    def fn(x):
        return x - x.to(torch.bfloat16).to(torch.float32)

    x = torch.randn(32)
    assert fn(x).abs().max() > 0
    exact(build(fn)(x), fn(x))


def test_integer_division_with_mixed_signs():
    """Floor, truncation, remainder and fmod each keep their own sign rule."""

    def fn(a, b):
        return a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)

    a = torch.tensor([-13, 13, -13, 13, -41, 0], dtype=torch.int16)
    b = torch.tensor([5, -5, -5, 5, 41, -3], dtype=torch.int16)
    exact(build(fn)(a, b), fn(a, b))


def test_lazily_conjugated_input_is_honoured():
    """A complex input whose conjugation is only a flag is read correctly."""

    def fn(z, w):
        return (z * w).sum(-1), (w.conj() + z).imag

    z, w = torch.randn(2, 3, 4, dtype=torch.complex64)
    fast = build(fn)
    close(fast(z, w), fn(z, w))
    close(fast(z.conj(), w), fn(z.conj(), w))


def test_autocast_region_with_a_float32_island():
    """Autocast applies outside, and not inside, a block that disables it."""

    def fn(x, w):
        low = x @ w
        with torch.autocast("cpu", enabled=False):
            return low, x @ w

    fast, x, w = build(fn), torch.randn(4, 8), torch.randn(8, 3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        got, want = fast(x, w), fn(x, w)
    close(got[0], want[0], rtol=2e-2, atol=2e-2)
    close(got[1], want[1])
    close(fast(x, w), fn(x, w))


# Edge values and errors


def test_selecting_nothing_gives_empty_tensors():
    """Empty indices and empty tables flow through gathers and reductions."""

    def fn(table, index):
        rows = table.index_select(0, index)
        return rows, table.gather(0, index[:, None]), rows.sum(0), rows.mean()

    fast, index = build(fn), torch.empty(0, dtype=torch.long)
    for table in (torch.randn(4, 3), torch.empty(0, 3)):
        exact(fast(table, index), fn(table, index))


def test_embedding_rejects_ids_outside_the_table():
    """Token ids that are too large or negative raise instead of being clamped."""
    table = torch.randn(7, 3)
    check_rejects(
        IndexError,
        lambda ids: F.embedding(ids, table),
        [torch.tensor([0, 6, 3])],
        [torch.tensor([0, 7, 3])],
        [torch.tensor([0, -1, 3])],
    )


def test_negative_tensor_indices_count_from_the_end():
    """Advanced indexing wraps negative indices for reads and for gradients."""

    def fn(x, rows):
        return x[rows] * 2

    args = torch.randn(5, 3), torch.tensor([-1, 4, -5, -2])
    close(value_and_grads(build(fn), *args), value_and_grads(fn, *args))


def test_integer_division_by_zero_raises():
    """A zero integer divisor is an error, not a made-up quotient."""
    a = torch.tensor([9, 8, 7])
    check_rejects(
        RuntimeError,
        lambda x, y: x // y,
        [a, torch.tensor([2, 3, 4])],
        [a, torch.tensor([2, 0, 4])],
    )


def test_assert_on_tensor_values_still_fires():
    """An assertion whose result nothing uses is not removed as dead code."""
    # Built from text because pytest rewrites the assert statements in this file.
    source = "def fn(w):\n    assert (w >= 0).all(), 'negative'\n    return w / w.sum()"
    scope = {"__name__": __name__}
    exec(source, scope)
    fn, good, bad = scope["fn"], torch.tensor([1.0, 3.0]), torch.tensor([-1.0, 3.0])
    with pytest.raises(AssertionError, match="negative"):
        fn(bad)
    fast = build(fn)
    close(fast(good), fn(good))
    # For every backend, Dynamo turns the statement into `_assert_async`, which raises this.
    with pytest.raises(RuntimeError, match="negative") as caught:
        fast(bad)
    assert caught.type is RuntimeError
    close(fast(good), fn(good))


def test_extrema_with_nan_and_ties():
    """NaN wins a maximum or minimum, and the first of equal values is chosen."""

    def fn(x):
        return x.argmax(1), x.argmin(1), x.amax(1), x.amin(1)

    x = torch.tensor([[1, NAN, 9, NAN], [4, 4, -2, -2], [-INF] * 4, [0, INF, 1, NAN]])
    exact(build(fn)(x), fn(x))


def test_cross_entropy_with_forbidden_classes_and_padding():
    """Logits of -inf and ignored labels leave the loss and gradient finite."""
    logits, labels = torch.randn(4, 5), torch.tensor([0, -100, 4, 2])
    logits[:, 1] = -INF

    def fn(x, y):
        return F.cross_entropy(x, y)

    got = value_and_grads(build(fn), logits, labels)
    close(got, value_and_grads(fn, logits, labels))
    assert got[0].isfinite()


def test_average_pool_windows_that_overhang_the_edge():
    """The divisor is right with ceil_mode, with and without counted padding."""

    def fn(x):
        return [
            F.avg_pool2d(x, (3, 2), 2, (1, 0), True, count_include_pad=counted)
            for counted in (True, False)
        ]

    x = torch.randn(1, 2, 6, 7)
    close(build(fn)(x), fn(x))


# Custom operators, control flow and memory


@torch.library.custom_op("field_cases::running_total_", mutates_args=["x"])
def running_total_(x: torch.Tensor) -> None:
    array = x.numpy()
    array[...] = array.cumsum(-1)


def test_mutating_custom_op_is_ordered_with_its_neighbours():
    """Reads before and after an opaque in-place op see old and new values."""

    def fn(x):
        before = x.sum()
        running_total_(x[1])
        return before, x * 2

    got = torch.randn(3, 4)
    want = got.clone()
    close(build(fn, fallback="allow")(got), fn(want))
    close(got, want)


def test_cond_takes_either_branch_with_gradients():
    """Branches over strided slices give the values and gradients of an if."""

    def even(x):
        return x[::2].cumsum(1)

    def odd(x):
        return x[1::2].sqrt()

    def plain(x):
        return even(x) if x.min() < 0 else odd(x)

    fast = build(lambda x: torch.cond(x.min() < 0, even, odd, (x,)))
    for x in (torch.rand(4, 3) - 2, torch.rand(4, 3) + 1):
        close(value_and_grads(fast, x), value_and_grads(plain, x))


def test_while_loop_reads_a_tensor_from_its_closure():
    """The trip count and a captured tensor may both change between calls."""

    def fn(x, rate, steps):
        def body(i, value):
            return i + 1, value * rate + 1

        start = torch.zeros((), dtype=torch.long)
        return torch.while_loop(lambda i, _: i < steps, body, (start, x))[1]

    fast = build(fn)
    for steps in (3, 1, 6):
        x, rate = torch.randn(4), torch.rand(4)
        want = x
        for _ in range(steps):
            want = want * rate + 1
        close(fast(x, rate, torch.tensor(steps)), want)


def test_deleted_model_releases_its_weights():
    """Nothing holds on to parameter memory once model and caches are gone."""

    def use_once():
        memory = np.ones((16, 16), dtype=np.float32)
        model = nn.Linear(16, 16)
        model.weight = nn.Parameter(torch.from_numpy(memory))
        x = torch.randn(2, 16)
        with torch.no_grad():
            close(build(model)(x), model(x))
        return weakref.ref(memory)

    alive = use_once()
    torch._dynamo.reset()
    gc.collect()
    build(lambda x: x + 1)(torch.ones(2))  # lets a runtime finish deferred frees
    gc.collect()
    assert alive() is None
