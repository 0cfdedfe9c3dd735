"""Tensors whose storage is a buffer on one of XLA's devices.

storage     a buffer, and how it holds a storage's elements
windows     where a view lies in that buffer
access      reading and writing a window, in StableHLO
steps       one op on windows
batches     the execution of one step, or of those of an optimizer
checks      failures that the host has not yet looked at
transfers   to and from the host
runner      a compiled segment
"""
