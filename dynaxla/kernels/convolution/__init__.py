"""Convolutions in float32 with channels last, as products that read their windows in place.

A row of the product is a position of the output, a column is one of its channels, and the sum runs
over taps and input channels. A small table says where each tap of each row lies in the input.

    windows                 the geometry, and that table
    columns                 how output channels and their groups fill the vectors of a tile
    forward                 a convolution or its transpose, which is the input's gradient
    weights, epilogue       how it reads its weights; what it does to a sum before storing it
    weight_gradient
"""
