"""flex_attention, as Dynamo records it and as eager computes it."""

from torch._higher_order_ops.flex_attention import flex_attention, sdpa_dense

OPERATOR = flex_attention
in_plain_ops = sdpa_dense
