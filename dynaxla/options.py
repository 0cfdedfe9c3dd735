"""Validated options: ``torch.compile(options=...)`` over ``DYNAXLA_<OPTION>`` over defaults."""

import ast
import difflib
import os
import re
import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from dynaxla.errors import DynaxlaWarning, OptionError

# Only max-autotune means something here. All are accepted, so that a change of backend is one edit.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
_BYTES = re.compile(r"(\d+(?:\.\d*)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_AXIS = re.compile(r"[^\W\d].*\[-?\d+\]")

_DEVICE = re.compile(r"[a-z][a-z0-9_]*(:\d+)?")

PREVIEW = "(preview)"
DEFAULT_CACHE_SIZE = 2 << 30
DEFAULT_POOL_SIZE = 8 << 30
DEFAULT_MAX_EXECUTABLES = 512


@dataclass(frozen=True)
class Options:
    fallback: Literal["allow", "error"] = "allow"
    shapes: Literal["bucket", "exact"] = "bucket"
    buckets: tuple[int, ...] = ()
    """For every axis."""
    axis_buckets: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The option `buckets`, where it is a dict."""
    compile: Literal["blocking", "background"] = "blocking"
    random: Literal["xla", "eager"] = "xla"
    functionalize: bool = True
    freeze: bool = False
    max_autotune: bool = False
    xla_flags: tuple[tuple[str, bool | int | float | str], ...] = ()
    verify: bool = False
    cache: bool = True
    repro_dir: str = ""
    device: str = ""
    mesh: tuple[tuple[str, int], ...] = ()
    shard: tuple[tuple[str, tuple[tuple[str, ...], ...]], ...] = ()
    """Each glob, with the mesh's axes for each leading axis of the tensors that it matches."""
    preview: bool = False
    """Set by `dynaxla.preview` alone, through the key `PREVIEW`."""

    def affecting_code(self) -> str:
        """The options that belong in a cache key."""
        left_out = ("compile", "verify", "cache", "repro_dir")
        return " ".join(f"{k}={v}" for k, v in vars(self).items() if k not in left_out)


_said: set[str] = set()


def warn_once(message: str) -> None:
    """The environment is read for every graph, and Dynamo resets Python's own record of this."""
    if message not in _said:
        warnings.warn(message, DynaxlaWarning, stacklevel=3)
        _said.add(message)


def forget_said() -> None:
    _said.clear()


def _plain(value: Any) -> str:
    return str(value).strip().lower()


def _nearest(word: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    return next(iter(difflib.get_close_matches(word, known, n=1, cutoff=cutoff)), None)


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if _plain(value) not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return _plain(value)

    return parse


def _flag(value: Any) -> bool:
    text = _plain(value)
    if text not in _TRUE + _FALSE:
        raise ValueError("True or False")
    return text in _TRUE


def _buckets(value: Any) -> tuple[int, ...]:
    try:
        items = re.sub(r"[][(),]", " ", value).split() if isinstance(value, str) else value
        sizes = sorted({int(str(item)) for item in items})
    except (TypeError, ValueError):
        sizes = []
    if not sizes or sizes[0] < 1:
        raise ValueError("a list of positive integers, such as [32, 128, 512]")
    return tuple(sizes)


def _device(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool) or not _DEVICE.fullmatch(_plain(value)):
        raise ValueError("the name of a PJRT platform, such as 'tpu', 'cuda', 'cuda:1' or 'cpu'")
    return re.sub(r"^gpu\b", "cuda", _plain(value))


def _mapping(value: Any, expected: str) -> Mapping[str, Any]:
    """A variable holds it as Python or JSON would write it."""
    try:
        found = ast.literal_eval(value.replace("null", "None")) if isinstance(value, str) else value
    except (SyntaxError, ValueError):
        found = value
    if not isinstance(found, Mapping) or not all(isinstance(key, str) and key for key in found):
        raise ValueError(expected)
    return found


def _mesh(value: Any) -> tuple[tuple[str, int], ...]:
    expected = "a dict from axis names to positive sizes, such as {'data': 2, 'model': 4}"
    axes = _mapping({} if value is None else value, expected)
    for name, size in axes.items():
        if (
            not re.fullmatch(r"[\w-]+", name, re.ASCII)
            or not str(size).isdecimal()
            or not int(size)
        ):
            raise ValueError(expected)
    return tuple((name, int(size)) for name, size in axes.items())


def _shard(value: Any) -> tuple[tuple[str, tuple[tuple[str, ...], ...]], ...]:
    expected = "a dict from globs to mesh axes, such as {'*up.weight': ('model', None)}"

    def listed(items: Any) -> tuple[Any, ...]:
        return () if items is None else tuple(items) if _is_listing(items) else (items,)

    globs = _mapping({} if value is None else value, expected)
    found = tuple((glob, tuple(map(listed, listed(axes)))) for glob, axes in globs.items())
    if not all(isinstance(name, str) for _, axes in found for names in axes for name in names):
        raise ValueError(expected)
    return found


def _is_listing(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _with_known_axes(options: Options) -> Options:
    known = [name for name, _ in options.mesh]
    if options.shard and not known:
        raise OptionError("option 'shard' needs the option 'mesh', such as {'data': 2, 'model': 4}")
    for glob, axes in options.shard:
        used = [name for names in axes for name in names]
        for name in used:
            if name not in known:
                raise OptionError(
                    f"option 'shard' splits {glob!r} over {name!r}, which is no axis of the mesh; "
                    f"its axes are {', '.join(known)}"
                )
            if used.count(name) > 1:
                raise OptionError(f"option 'shard' splits {glob!r} over {name!r} twice")
    return options


def _buckets_or_axes(value: Any) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    expected = "a dict from axes to their buckets, such as {'x[1]': [32, 128]}"
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = dict(ast.literal_eval(value.strip()))
        except (SyntaxError, TypeError, ValueError):
            raise ValueError(expected) from None
    if not isinstance(value, Mapping):
        return _buckets(value)
    named = {str(axis).strip().replace('"', "'"): sizes for axis, sizes in value.items()}
    if not named or not all(map(_AXIS.fullmatch, named)):
        raise ValueError(expected)
    try:
        return {axis: _buckets(sizes) for axis, sizes in named.items()}
    except ValueError as each:
        raise ValueError(f"a dict that gives each axis {each}") from None


def parse_folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ValueError("the path of a folder")
    path = os.path.expanduser(os.fsdecode(value))
    if path.startswith("~"):
        home = path.split(os.sep)[0]
        raise ValueError(f"the path of a folder ({home} names no user's home; yours is ~/)")
    return path


def _xla_value(value: Any) -> bool | int | float | str:
    """XLA wants each flag in its own type."""
    if not isinstance(value, bool | int | float | str):
        raise TypeError(value)
    if isinstance(value, str) and re.fullmatch(r"-?\d+", value):
        return int(value)
    return {"true": True, "false": False}.get(_plain(value), value)


def _xla_flags(value: Any) -> tuple[tuple[str, bool | int | float | str], ...]:
    try:
        if isinstance(value, str):
            parts = (flag.partition("=") for flag in shlex.split(value))
            value = {name: text if sign else True for name, sign, text in parts}
        return tuple(sorted((name.lstrip("-"), _xla_value(v)) for name, v in value.items()))
    except (AttributeError, TypeError, ValueError):
        raise ValueError("a dict of flags, such as {'xla_cpu_use_onednn': True}") from None


def _positive(value: str) -> int:
    if not value.strip().isdecimal() or int(value) < 1:
        raise ValueError("a positive integer")
    return int(value)


def parse_bytes(text: str) -> int:
    found = _BYTES.fullmatch(text.strip())
    if not found:
        raise ValueError("a size such as 500M or 2G")
    return int(Fraction(found[1].rstrip(".")) * 1024 ** " kmgt".index((found[2] or " ").lower()))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "fallback": _one_of("allow", "error"),
    "shapes": _one_of("bucket", "exact"),
    "buckets": _buckets_or_axes,
    "compile": _one_of("blocking", "background"),
    "random": _one_of("xla", "eager"),
    "functionalize": _flag,
    "freeze": _flag,
    "max_autotune": _flag,
    "xla_flags": _xla_flags,
    "verify": _flag,
    "cache": _flag,
    "repro_dir": parse_folder,
    "device": _device,
    "mesh": _mesh,
    "shard": _shard,
}
_VARIABLES = (
    *(f"DYNAXLA_{name.upper()}" for name in _PARSERS),
    "DYNAXLA_CACHE_DIR",
    "DYNAXLA_CACHE_SIZE",
    "DYNAXLA_MAX_EXECUTABLES",
    "DYNAXLA_POOL_SIZE",
    "XLA_DISABLE_FUNCTIONALIZATION",
)
# Takes in a slip in the prefix, and leaves out other projects' names, such as XLA_CACHE_DIR.
_SIMILARITY_OF_A_TYPO = 0.9


def _parse(parser: Callable[[Any], Any], value: Any, origin: str) -> Any:
    try:
        return parser(value)
    except ValueError as expected:
        raise OptionError(f"{origin} must be {expected}, not {value!r}") from None


def from_variable(name: str) -> str:
    """Its text. A variable that is empty or blank counts as unset."""
    return os.environ.get(name, "").strip()


def mistyped_variables() -> list[str]:
    """A sentence for each variable that seems meant for dynaxla, but that nothing reads."""
    found = []
    for name in sorted(os.environ.keys() - _VARIABLES):
        plain = name.strip().upper()
        cutoff = 0.0 if plain.startswith("DYNAXLA_") else _SIMILARITY_OF_A_TYPO
        if nearest := _nearest(plain, _VARIABLES, cutoff):
            found.append(f"dynaxla ignores the unknown variable {name}; did you mean {nearest}?")
    return found


def _from_environment() -> dict[str, Any]:
    for message in mistyped_variables():
        warn_once(message)
    values = {}
    if text := from_variable("XLA_DISABLE_FUNCTIONALIZATION"):
        values["functionalize"] = not _parse(_flag, text, "XLA_DISABLE_FUNCTIONALIZATION")
    for name, parser in _PARSERS.items():
        variable = f"DYNAXLA_{name.upper()}"
        if text := from_variable(variable):
            values[name] = _parse(parser, text, variable)
    return values


def _limit(variable: str, parser: Callable[[str], int], default: int) -> int:
    text = from_variable(variable)
    return _parse(parser, text, variable) if text else default


def cache_size_limit() -> int:
    """In bytes. Like the next, it holds for the whole process, so no option sets it."""
    return _limit("DYNAXLA_CACHE_SIZE", parse_bytes, DEFAULT_CACHE_SIZE)


def pool_size_limit() -> int:
    """In bytes."""
    return _limit("DYNAXLA_POOL_SIZE", parse_bytes, DEFAULT_POOL_SIZE)


def executable_limit() -> int:
    return _limit("DYNAXLA_MAX_EXECUTABLES", _positive, DEFAULT_MAX_EXECUTABLES)


def resolve(given: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if mode is not None and _plain(mode) not in _MODES:
        raise OptionError(f"unknown mode {mode!r}; torch's modes are {', '.join(_MODES)}")
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"options must be a dict, such as {{'verify': True}}, not {given!r}")
    explicit: dict[str, Any] = {}
    for name, value in (given or {}).items():
        if name == PREVIEW:
            explicit["preview"] = True
            continue
        if name not in _PARSERS:
            nearest = _nearest(_plain(name), _PARSERS)
            raise OptionError(
                f"unknown dynaxla option {name!r}; did you mean {nearest!r}? "
                f"The options are {', '.join(_PARSERS)}"
            )
        explicit[name] = _parse(_PARSERS[name], value, f"option {name!r}")
    if mode is not None and _plain(mode).startswith("max-autotune"):
        explicit["max_autotune"] = True
    if explicit.get("shapes") == "exact" and "buckets" in explicit:
        raise OptionError("option 'buckets' contradicts shapes='exact'; give only one of them")
    if "buckets" in explicit:
        explicit["shapes"] = "bucket"
    values = _from_environment() | explicit
    if isinstance(values.get("buckets"), dict):
        values["axis_buckets"] = tuple(sorted(values.pop("buckets").items()))
    return _with_known_axes(Options(**values))
