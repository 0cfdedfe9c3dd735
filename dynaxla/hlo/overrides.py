"""Functions with a portable form, for which a target may register a form of its own."""

import functools
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from dynaxla.hlo.graph import builder

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class overridable(Generic[Arguments, Result]):
    """A decorator. A call goes to the form for the builder's target, or else to `portable`."""

    def __init__(self, portable: Callable[Arguments, Result]) -> None:
        self.portable = portable
        self._by_target: dict[str, Callable[Arguments, Result]] = {}
        functools.update_wrapper(self, portable)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._by_target.get(builder().target, self.portable)(*args, **kwargs)

    def on(
        self, target: str
    ) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
        def register(form: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            self._by_target[target] = form
            return form

        return register
