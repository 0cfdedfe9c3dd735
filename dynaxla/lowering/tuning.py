"""Choose among forms that compute the same thing: by the cost model, or by measuring them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar

from dynaxla.hlo import Value

Form = Callable[..., Value]
Tuner = Callable[[str, Mapping[str, Form], Sequence[Value]], str]

_tuner: ContextVar[Tuner | None] = ContextVar("tuner", default=None)


def choose(problem: str, forms: Mapping[str, Form], *operands: Value) -> Value:
    """Apply one of `forms` to `operands`. The first is the cost model's choice.

    `problem` names all that the forms depend on besides their operands, which are not padded.
    """
    tuner = _tuner.get()
    if tuner is None or len(forms) == 1:
        return next(iter(forms.values()))(*operands)
    # Choices nested in a form are left to the cost model, so that it runs as it was measured.
    with tuned_by(None):
        return forms[tuner(problem, forms, operands)](*operands)


def preferring(name: str, forms: Mapping[str, Form]) -> dict[str, Form]:
    return {name: forms[name], **forms}


@contextlib.contextmanager
def tuned_by(tuner: Tuner | None) -> Iterator[None]:
    token = _tuner.set(tuner)
    try:
        yield
    finally:
        _tuner.reset(token)
