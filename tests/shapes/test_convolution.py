"""Every way in which a convolution is computed, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import check, on_xla, slow_except, value_and_grads

CLOSE = {"rtol": 1e-4, "atol": 2e-4}
# The weight's shape, then the arguments after the bias.
FORMS = {
    "pointwise": (F.conv2d, (6, 4, 1, 1), {}),
    "strided pointwise": (F.conv2d, (6, 4, 1, 1), {"stride": 2, "padding": 1}),
    "patches": (F.conv2d, (6, 4, 3, 2), {"padding": (1, 2)}),
    "strided": (F.conv2d, (6, 4, 3, 5), {"stride": (2, 3), "padding": (1, 3)}),
    "few channels": (F.conv2d, (6, 4, 3, 5), {"stride": (2, 3), "padding": (3, 1)}),
    "dilated": (F.conv2d, (6, 4, 2, 3), {"dilation": (3, 2), "padding": 1}),
    "strided and dilated": (F.conv2d, (6, 4, 2, 3), {"dilation": 2, "stride": 2}),
    "depthwise": (F.conv2d, (4, 1, 3, 3), {"groups": 4, "padding": 1}),
    "strided depthwise": (F.conv2d, (4, 1, 3, 3), {"groups": 4, "stride": 2}),
    "grouped": (F.conv2d, (6, 2, 3, 3), {"groups": 2, "stride": 2}),
    "multiplier": (F.conv2d, (8, 1, 2, 2), {"groups": 4}),
    "transposed": (
        F.conv_transpose2d,
        (4, 3, 3, 2),
        {"stride": 2, "padding": (1, 2), "output_padding": 1},
    ),
    "transposed depthwise": (F.conv_transpose2d, (4, 1, 4, 4), {"stride": 2, "groups": 4}),
}


@pytest.mark.parametrize(
    "form", slow_except(FORMS, "pointwise", "patches", "depthwise", "grouped", "transposed")
)
def test_form(form):
    convolve, shape, arguments = FORMS[form]
    args = torch.randn(2, 4, 9, 8), torch.randn(shape)
    check(lambda x, w: convolve(x, w, **arguments), *args, grad=True, **CLOSE)


@pytest.mark.parametrize("axes", [(0,), (2, 3)], ids=["batch", "space"])
def test_padded_axes(axes):
    def fn(x, dense, depthwise):
        return F.conv2d(F.conv2d(x, dense, stride=2, padding=1).relu(), depthwise, groups=4)

    fast, weights = on_xla(fn, buckets=[16]), (torch.randn(4, 3, 3, 3), torch.randn(4, 1, 2, 2))
    for size in (7, 10):
        x = torch.randn([size + axis if axis in axes else n for axis, n in enumerate((2, 3, 8, 8))])

        def marked(x, *weights):
            for axis in axes:
                torch._dynamo.maybe_mark_dynamic(x, axis)
            return fast(x, *weights)

        got, want = (value_and_grads(f, x, *weights) for f in (marked, fn))
        torch.testing.assert_close(got, want, **CLOSE)


def two_layers(x, first, second):
    return F.conv2d(F.conv2d(x, first).tanh(), second)


def convnet_inputs():
    return torch.randn(2, 3, 7, 7), torch.randn(4, 3, 2, 2), torch.randn(2, 4, 2, 2)


@pytest.mark.parametrize("unpack", [torch.Tensor.detach, torch.Tensor.contiguous])
def test_activations_are_saved_with_their_channels_last(unpack):
    strides, args = {}, convnet_inputs()

    def pack(saved):
        strides[saved.shape] = saved.stride()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        check(two_layers, *args, grad=True, **CLOSE)
        assert strides[2, 4, 6, 6] == (144, 36, 6, 1), "eager, which ran last"
        value_and_grads(on_xla(two_layers), *args)
    assert strides[2, 4, 6, 6] == (144, 1, 24, 4)


def test_hooks_that_torch_traces_find_the_saved_activations():
    hooks = torch.fx.symbolic_trace(lambda x: x * 2), torch.fx.symbolic_trace(lambda x: x / 2)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        check(two_layers, *convnet_inputs(), grad=True, **CLOSE)


def test_saved_activation_reaches_aten_with_its_traced_strides():
    def fn(x, first, _):
        hidden = F.conv2d(x, first).tanh()
        return hidden.square().sum() + torch.matrix_exp(hidden / 9).sum((2, 3))

    args = convnet_inputs()
    got, want = (value_and_grads(f, *args) for f in (on_xla(fn, fallback="allow"), fn))
    torch.testing.assert_close(got, want, **CLOSE)


def test_a_masked_convolution_does_not_see_later_rows():
    x, weight = torch.zeros(2, 64, 16, 16), torch.randn(64, 64, 3, 3)
    weight[:, :, 2] = 0
    x[:, :, 9:] = torch.randn(2, 64, 7, 16) * 100
    check(lambda x: F.conv2d(x, weight, padding=1)[:, :, :9], x, rtol=0, atol=0)
