"""Give pooled memory back."""

from dynaxla import targets


def empty_cache() -> None:
    """Return to the system the memory that dynaxla keeps for the buffers of later calls.

    Results and compiled code are untouched. The next large call fills the pool again.
    """
    for target in targets.NATIVE.values():
        target.make_room()
