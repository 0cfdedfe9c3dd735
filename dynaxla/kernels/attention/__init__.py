"""Scaled dot-product attention, which holds only one block of scores at a time.

    heads       the operands, and the running softmax
    step        few queries, as in decoding: the lanes of a vector are keys, or parts of a head
    blocks      many queries: each lane is a query, so a softmax needs no sum across lanes
    backward    the gradients, from the same blocks

Sums are float32 whatever the operands are. A block of keys that the mask hides from all of a
task's queries with -inf is not read, and neither is padding.
"""
