"""The errors that users see, and the two signals by which a lowering rule declines."""

from collections.abc import Iterable


class DynaxlaError(RuntimeError):
    """Base class of the errors that dynaxla itself raises."""


class OptionError(DynaxlaError, ValueError):
    """An option, or its environment variable, has an unknown name or a bad value."""


class FallbackError(DynaxlaError):
    """An op would run in ATen, which ``fallback="error"`` forbids."""


class CompilationError(DynaxlaError):
    """A graph could not be lowered to StableHLO, or XLA rejected it."""


class VerificationError(DynaxlaError):
    """With ``verify=True``, XLA's result differs from eager's."""


class DynaxlaWarning(UserWarning):
    """Results are right, but a setting is ignored, or they come more slowly than they could."""


class Unsupported(Exception):
    """A rule cannot lower this call. The message says why, and the op runs in ATen."""


class NeedsExact(Exception):
    """A rule needs the concrete value of a size, so these symbols cannot be padded."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.symbols = frozenset(symbols)
        super().__init__(", ".join(sorted(self.symbols)))


def require(condition: object, reason: str) -> None:
    """Decline to lower the current op unless `condition` holds."""
    if not condition:
        raise Unsupported(reason)
