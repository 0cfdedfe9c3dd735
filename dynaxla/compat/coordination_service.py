"""A script that hosts XLA's coordination service until every rank has ended.

XLA aborts a process whose service is gone, so the service must outlive rank 0. It prints two ports:
the service's, and one to which each rank stays connected for as long as it lives.
"""

import contextlib
import os
import socket
import sys

from jaxlib import _jax

_SECONDS_TO_JOIN = 300


def main(host: str, count: int, silence: int) -> None:
    lifelines = socket.create_server((host, 0), backlog=count)
    lifelines.settimeout(_SECONDS_TO_JOIN)
    with socket.create_server((host, 0)) as free:
        port = free.getsockname()[1]
    # If it is not recoverable, one rank's death aborts the others before they can raise.
    _service = _jax.get_distributed_runtime_service(
        f"{host}:{port}", count, heartbeat_timeout=silence, recoverable=True
    )
    print(port, lifelines.getsockname()[1], flush=True)
    with contextlib.suppress(TimeoutError):
        for rank in [lifelines.accept()[0] for _ in range(count)]:
            rank.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            with contextlib.suppress(OSError):
                rank.recv(1)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
