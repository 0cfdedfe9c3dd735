"""JAX functions whose static arguments are fixed, and those derived from them."""

import contextlib
import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dynaxla import locks
from dynaxla.interop import captures, trees
from dynaxla.interop.tracing import DOUBLES, LONGS, Trace, Types, editions
from dynaxla.portable.modules import label_of

# Enough for any one model; a loop over ever new static values must not grow without end.
_REMEMBERED = 256

_by_name: "weakref.WeakValueDictionary[str, Function]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
named = _by_name.__getitem__


class Recent:
    """A mapping that forgets what was used longest ago."""

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = locks.reentrant()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
                return self._items[key]
        made = make()
        with self._lock:
            if len(self._items) >= _REMEMBERED:
                self._items.popitem(last=False)
            return self._items.setdefault(key, made)


class Function:
    """From arrays to a list of arrays. A graph refers to it by its `name`."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.name = f"{label}:{next(_numbers)}"
        self._traces = Recent()
        self._derived: dict[Hashable, Function] = {}
        _by_name[self.name] = self

    def _trace(self, types: Types) -> Trace:
        raise NotImplementedError

    def trace(self, types: Types) -> Trace:
        if not all(type(size) is int for type_ in types for size in type_.shape):
            return self._trace(types)
        return self._traces.get(types, lambda: self._trace(types))

    def derived(self, kind: Callable[..., "Function"], *details: Hashable) -> "Function":
        if (key := (kind, details)) not in self._derived:
            self._derived.setdefault(key, kind(self, *details))
        return self._derived[key]


class Gradient(Function):
    """From a function's operands, and then the gradients of its `results`, to those of `wanted`."""

    def __init__(self, primal: Function, wanted: Sequence[int], results: Sequence[int]) -> None:
        super().__init__(f"gradient of {primal.label}")
        self.primal, self.wanted, self.results = primal, wanted, results

    def _trace(self, types: Types) -> Trace:
        count = len(types) - len(self.results)
        primal = self.primal.trace(types[:count])

        def gradients(*arrays: Any) -> list[Any]:
            def of_wanted(*wanted: Any) -> list[Any]:
                given = dict(enumerate(arrays[:count])) | dict(
                    zip(self.wanted, wanted, strict=True)
                )
                results = primal(*given.values())
                return [results[position] for position in self.results]

            _, pull_back = jax.vjp(of_wanted, *(arrays[position] for position in self.wanted))
            # torch's gradient of a complex number is the conjugate of JAX's.
            return [jnp.conj(g) for g in pull_back([jnp.conj(g) for g in arrays[count:]])]

        return Trace(gradients, types, primal.x64, primal.edition)


class Batched(Function):
    """A function mapped over the first axis of the operands that are `batched`."""

    def __init__(self, single: Function, batched: Sequence[bool]) -> None:
        super().__init__(f"vmap of {single.label}")
        self.single, self.batched = single, batched

    def _trace(self, types: Types) -> Trace:
        pairs = zip(types, self.batched, strict=True)
        single = self.single.trace(tuple(t._replace(shape=t.shape[cut:]) for t, cut in pairs))
        mapped = jax.vmap(single, tuple(0 if batched else None for batched in self.batched))
        trace = Trace(mapped, types, single.x64, single.edition)
        trace.structure = single.structure
        return trace


_versions, _bound = Recent(), Recent()


def version_of(value: Any) -> Any:
    """The same for as long as `value`, and all that it reads, stay the same."""
    if isinstance(value, captures.LITERALS):
        return type(value), repr(value)
    return _versions.get(captures.snapshot(value), lambda: next(editions))


def _x64_choices(types: Types) -> list[bool]:
    """x64 also makes `jnp.ones(3)` a float64, which code written for float32 does not expect."""
    dtypes = {type_.dtype for type_ in types if not type_.weak}
    if not dtypes.isdisjoint(DOUBLES):
        return [True]
    if dtypes.isdisjoint(LONGS):
        return [False]
    return [False, True] if any(dtype.is_floating_point for dtype in dtypes) else [True]


def _is_result(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, str)


class Bound(Function):
    """The user's function, with the nesting of its arguments and those that are static."""

    def __init__(self, label: str, skeleton: trees.Skeleton, versions: Sequence[Any]) -> None:
        super().__init__(label)
        self.skeleton, self.versions = skeleton, versions
        self.objects: Sequence[Any] = ()
        """The function, and then the static arguments."""
        self.edition = next(editions)

    @contextlib.contextmanager
    def _ignoring_its_writes(self) -> Iterator[None]:
        """What a function changes while it is traced, such as a counter, does not outdate it."""
        pairs = zip(self.objects, self.versions, strict=True)
        current = [(value, version) for value, version in pairs if version_of(value) == version]
        try:
            yield
        finally:
            for value, version in current:
                _versions.get(captures.snapshot(value), functools.partial(lambda v: v, version))

    def trace_with(self, types: Types, x64: bool) -> Trace:
        function, *constants = self.objects
        structure: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = trees.join(self.skeleton, iter(arrays), iter(constants))
            skeleton, results, others = trees.split(function(*args, **kwargs), _is_result)
            structure[:] = skeleton, tuple(others)
            return results

        with self._ignoring_its_writes():
            trace = Trace(flat, types, x64, self.edition)
        trace.structure = tuple(structure)
        return trace

    def _trace(self, types: Types) -> Trace:
        first, *others = _x64_choices(types)
        try:
            return self.trace_with(types, first)
        except (OverflowError, TypeError):
            if not others:
                raise
        return self.trace_with(types, others[0])


def bind(function: Callable[..., Any], skeleton: trees.Skeleton, constants: Sequence[Any]) -> Bound:
    """One object for all calls that would trace alike."""
    objects = function, *constants
    versions = tuple(map(version_of, objects))
    bound = _bound.get((skeleton, versions), lambda: Bound(label_of(function), skeleton, versions))
    # The objects that it was first bound to may have changed since.
    bound.objects = objects
    return bound
