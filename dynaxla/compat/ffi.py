"""XLA's foreign function interface, through which an executable calls machine code of ours.

The structures follow xla/ffi/api/c_api.h, which jaxlib ships, up to the last field that we use.
"""

import ctypes
import functools
import re
from ctypes import c_int32, c_int64, c_void_p
from pathlib import Path

import jax

# The versions whose header these structures were compared with, and the one between.
_KNOWN_VERSIONS = ((0, 3), (0, 4), (0, 5))
METADATA_EXTENSION = 1


def _structure(name: str, **fields: type) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


_START = {"struct_size": c_int64, "extension_start": c_void_p}

Version = _structure("Version", **_START, major=c_int32, minor=c_int32)
Metadata = _structure(
    "Metadata", struct_size=c_int64, version=Version, traits=c_int32, state_type=c_int64
)
Extension = _structure(
    "Extension", struct_size=c_int64, type=c_int32, next=c_void_p, metadata=c_void_p
)
Buffer = _structure("Buffer", **_START, dtype=c_int32, data=c_void_p)
Buffers = _structure("Buffers", **_START, count=c_int64, types=c_void_p, items=c_void_p)
CallFrame = _structure(
    "CallFrame",
    **_START,
    api=c_void_p,
    context=c_void_p,
    stage=c_int32,
    operands=Buffers,
    results=Buffers,
)
Api = _structure(
    "Api",
    **_START,
    version=Version,
    internal=c_void_p,
    before_destroy_error=c_void_p * 2,
    destroy_error=c_void_p,
    before_schedule=c_void_p * 8,
    schedule=c_void_p,
    count_threads=c_void_p,
)
"""Each function takes the address of its arguments: the two fields of `_START`, and then

- `destroy_error`: the error;
- `schedule`: the context, a function, and the pointer to call it with;
- `count_threads`: the context, and where to write the count.

The last two return an error, or null.
"""


@functools.cache
def version() -> tuple[int, int] | None:
    """That of the installed jaxlib, or None if its structures may differ from ours."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(errors="replace")
    except OSError:
        return None
    found = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    return next((known for known in _KNOWN_VERSIONS if known == found), None)


def register(name: str, address: int) -> None:
    """Make the handler at `address` the target of custom calls on the CPU, for good."""
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(c_void_p(address)), platform="cpu")
