"""Machine code for the CPU, generated with llvmlite and called from inside XLA's executables.

A kernel is specialized for an instruction set and for dtypes. Sizes are an operand, so a process
needs only a few kernels. Its work is cut into tasks that write apart from one another, and which
thread runs a task changes no bit of the result.

    tiles, formats          the tables: instruction sets, and how weights are stored
    dots, panels            products with weights whose summed axis is minor, and major
    gemm, epilogue          products of many rows, and the elementwise ops after them
    nibbles                 few rows times int4 weights
    convolution/, moments   convolutions and their gradients; batch norm's sums
    attention/              forward and backward
    code, vectors           what kernels are written in
    handler, library        sharing tasks among XLA's threads; compiling and loading
    float_mode              keeping denormals in those threads
"""
