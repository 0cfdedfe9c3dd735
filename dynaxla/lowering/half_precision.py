"""Where eager rounds a number that meets a bfloat16 or float16 tensor.

Its kernels compute in float32. Most round a Python number, or a wider tensor of no axes, to the
result's dtype first: ``x - 1.7`` is zero where `x` is 1.7. Those listed here take it in float32.
"""

_ON_ANY_DEVICE = {
    "mul": ["other"],
    "div": ["other"],
    "true_divide": ["other"],
    "floor_divide": ["other"],
    "addcmul": ["value"],
    "addcdiv": ["value"],
    "lerp": ["weight"],
    "threshold": ["threshold"],
    "hardtanh_backward": ["min_val", "max_val"],
    "leaky_relu": ["negative_slope"],
    "rrelu_with_noise": ["lower", "upper"],
    "elu": ["alpha", "scale", "input_scale"],
    "celu": ["alpha"],
    "softplus": ["beta", "threshold"],
}
_SUMMANDS = ["self", "other", "alpha"]


def _with_gradients(parameters: dict[str, list[str]]) -> dict[str, list[str]]:
    """A gradient does as its op, unless it is listed."""
    both = {f"{op}_backward": names for op, names in parameters.items()} | parameters
    return {f"aten.{op}": names for op, names in both.items()}


_UNROUNDED = _with_gradients(_ON_ANY_DEVICE)
_BY_DEVICE = {
    "cuda": _UNROUNDED | _with_gradients(dict.fromkeys(("add", "sub", "rsub", "mul"), _SUMMANDS)),
}


def rounds_number(op: str, parameter: str, device: str, is_tensor: bool) -> bool:
    """`op` is a name such as ``aten.mul``, and `parameter` one from its schema."""
    if is_tensor and parameter not in ("self", "other"):
        return True
    return parameter not in _BY_DEVICE.get(device.partition(":")[0], _UNROUNDED).get(op, ())
