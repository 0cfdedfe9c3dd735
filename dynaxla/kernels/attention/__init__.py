"""Scaled dot-product attention, which holds only one block of scores at a time.

    heads       the operands, and the running softmax
    step        few queries, as in decoding: the lanes of a vector are keys, or parts of a head
    blocks      many queries: each lane is a query, so a softmax needs no sum across lanes
    backward    the gradients, from the same blocks

Sums are float32 whatever the operands are, and padding is not read. Eager multiplies hidden keys
and values by zero, which keeps a NaN. So `blocks` and `backward` skip them only if they are finite.
`step` does not read the hidden end of a cache.
"""
