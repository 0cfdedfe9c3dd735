"""Where executables run: clients, transfer, streams, the pool and forks."""
