"""Validated options: ``torch.compile(options=...)`` over ``DYNAXLA_<OPTION>`` over defaults."""

import ast
import contextlib
import difflib
import json
import os
import re
import shlex
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from dynaxla.errors import DynaxlaWarning, OptionError

# Only max-autotune means something here. All are accepted, so that a change of backend is one edit.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_TRUE = ("1", "true", "yes", "y", "on")
_FALSE = ("0", "false", "no", "n", "off")
_NOTHING = ("", "none", "null", "[]", "()", "{}")
_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*|(?=\.\d))(?:\.\d*)?(?:e\+?\d\d?)?"
_BYTES = re.compile(rf"({_NUMBER})\s*(?:([kmgt])i?)?b?")
_AXIS = re.compile(r"[^\W\d].*\[-?\d+\]")
_DEVICE = re.compile(r"[a-z][a-z0-9_]*(:\d+)?")

PREVIEW, VARYING = "(preview)", "(varying)"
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
    kernels: Literal["auto", "xla"] = "auto"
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
    varying: bool = False
    """Every symbol is expected to change. Set by `dynaxla.optimize`, through the key `VARYING`."""
    strict: bool = False
    """Every call waits for its own bucket. Set for a bundle."""

    def affecting_code(self) -> str:
        """The options that belong in a cache key."""
        left_out = ("compile", "verify", "cache", "repro_dir", "varying", "strict")
        return " ".join(f"{k}={v}" for k, v in vars(self).items() if k not in left_out)


_said: set[str] = set()


def warn_once(message: str) -> None:
    """Python would repeat it for every graph, because Dynamo resets the warning filters."""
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


def _positive(value: Any) -> int:
    """Also as 1,000, 1e3 or 8.0, and as an element of an array or a tensor."""
    text = _plain(value.item() if getattr(value, "ndim", None) == 0 else value)
    number = Fraction(text.replace(",", "")) if re.fullmatch(_NUMBER, text) else Fraction(0)
    if number < 1 or number.denominator != 1:
        raise ValueError("a positive integer")
    return int(number)


def parse_bytes(text: str) -> int:
    if not (found := _BYTES.fullmatch(_plain(text))):
        raise ValueError("a size such as 500M or 2G")
    return int(Fraction(found[1].replace(",", "")) * 1024 ** " kmgt".index(found[2] or " "))


def _items(value: Any) -> list[Any]:
    """A single value stands for a list of one. Not a generator: each graph reads options anew."""
    is_single = isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0
    return list(value) if isinstance(value, Collection) and not is_single else [value]


def _literal(value: Any) -> Any:
    """Text may hold a dict or a list, as JSON or Python would write it."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", "(")):
        for read in (json.loads, ast.literal_eval):
            with contextlib.suppress(SyntaxError, TypeError, ValueError, RecursionError):
                return read(value.strip())
    return value


def _mapping(value: Any, expected: str) -> dict[str, Any]:
    try:
        found = dict(_literal(value))
    except (TypeError, ValueError):
        raise ValueError(expected) from None
    if not all(isinstance(key, str) and key for key in found):
        raise ValueError(expected)
    return found


def parse_buckets(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        if re.search(r",0\d", value):
            raise ValueError("written without a thousands separator, as in 512,1024")
        value = re.findall(r"[^][(){},;\s]+", value)
    with contextlib.suppress(ValueError):
        if sizes := sorted(set(map(_positive, _items(value)))):
            return tuple(sizes)
    raise ValueError("a list of positive integers, such as [32, 128, 512]")


def _buckets_or_axes(value: Any) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    if not isinstance(value, Mapping) and not (isinstance(value, str) and ":" in value):
        return parse_buckets(value)
    expected = "a dict from axes to their buckets, such as {'x[1]': [32, 128]}"
    named = {a.strip().replace('"', "'"): sizes for a, sizes in _mapping(value, expected).items()}
    if not all(map(_AXIS.fullmatch, named)):
        raise ValueError(expected)
    try:
        return {axis: parse_buckets(sizes) for axis, sizes in named.items()}
    except ValueError as each:
        raise ValueError(f"a dict that gives each axis {each}") from None


def _device(value: Any) -> str:
    if isinstance(value, bool) or not _DEVICE.fullmatch(_plain(value)):
        raise ValueError("the name of a PJRT platform, such as 'tpu', 'cuda', 'cuda:1' or 'cpu'")
    return re.sub(r"^gpu\b", "cuda", _plain(value))


def _mesh(value: Any) -> tuple[tuple[str, int], ...]:
    expected = "a dict from axis names to positive sizes, such as {'data': 2, 'model': 4}"
    if isinstance(value := _literal(value), str):  # As in data=2,model=4.
        words = re.findall(r"[^{},;\s]+", re.sub(r"\s*[=:]\s*", "=", value))
        value = [word.split("=") for word in words]
    axes = _mapping(value, expected)
    with contextlib.suppress(ValueError):
        if all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in axes):
            return tuple((name, _positive(size)) for name, size in axes.items())
    raise ValueError(expected)


def _shard(value: Any) -> tuple[tuple[str, tuple[tuple[str, ...], ...]], ...]:
    expected = "a dict from globs to mesh axes, such as {'*up.weight': ('model', None)}"

    def listed(items: Any) -> tuple[Any, ...]:
        return () if items is None else tuple(_items(items))

    globs = _mapping(value, expected)
    found = tuple((glob, tuple(map(listed, listed(axes)))) for glob, axes in globs.items())
    if not all(isinstance(name, str) for _, axes in found for names in axes for name in names):
        raise ValueError(expected)
    return found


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
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, bool | int | float | str):
        raise TypeError(value)
    if isinstance(value, str) and re.fullmatch(r"-?\d+", value):
        return int(value)
    return {"true": True, "false": False}.get(_plain(value), value)


def _flags_in(text: str) -> list[tuple[str, Any]]:
    """As in XLA_FLAGS. A value may hold commas, so only one before another flag separates."""
    flags: list[tuple[str, Any]] = []
    for word in shlex.split(re.sub(r",\s*(?=--|xla_|$)", " ", re.sub(r"\s*=\s*", "=", text))):
        name, sign, value = word.partition("=")
        if flags and flags[-1][1] is True and not sign and not name.startswith(("--", "xla_")):
            flags[-1] = flags[-1][0], word
        else:
            flags.append((name, value if sign else True))
    return flags


def _xla_flags(value: Any) -> tuple[tuple[str, bool | int | float | str], ...]:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        if not isinstance(value := _literal(value), Mapping):
            is_text = all(isinstance(item, str) for item in _items(value))
            value = dict(_flags_in(" ".join(_items(value))) if is_text else _items(value))
        flags = {name.strip().lstrip("-"): _xla_value(each) for name, each in value.items()}
        if all(name.isidentifier() for name in flags):
            return tuple(sorted(flags.items()))
    raise ValueError("a dict or a list of flags, such as ['--xla_cpu_use_onednn=true']")


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "fallback": _one_of("allow", "error"),
    "shapes": _one_of("bucket", "exact"),
    "buckets": _buckets_or_axes,
    "compile": _one_of("blocking", "background"),
    "random": _one_of("xla", "eager"),
    "functionalize": _flag,
    "freeze": _flag,
    "kernels": _one_of("auto", "xla"),
    "max_autotune": _flag,
    "xla_flags": _xla_flags,
    "verify": _flag,
    "cache": _flag,
    "repro_dir": parse_folder,
    "device": _device,
    "mesh": _mesh,
    "shard": _shard,
}
# For these, None or an empty value turns the option off. For the others, None is "not given".
_OFF_BY_DEFAULT = ("buckets", "xla_flags", "repro_dir", "device", "mesh", "shard")
_VARIABLES = (
    *(f"DYNAXLA_{name.upper()}" for name in _PARSERS),
    "DYNAXLA_CACHE_DIR",
    "DYNAXLA_CACHE_SIZE",
    "DYNAXLA_MAX_EXECUTABLES",
    "DYNAXLA_POOL_SIZE",
    "XLA_DISABLE_FUNCTIONALIZATION",
)
# Low enough to catch DYNAXL_CACHE_DIR, and high enough to ignore others' XLA_CACHE_DIR.
_SIMILARITY_OF_A_TYPO = 0.9


def _parse(parser: Callable[[Any], Any], value: Any, origin: str) -> Any:
    try:
        return parser(value)
    except ValueError as expected:
        raise OptionError(f"{origin} must be {expected}, not {value!r}") from None


def _option(name: str, value: Any, origin: str) -> Any:
    if name in _OFF_BY_DEFAULT and _plain(value) in _NOTHING:
        return getattr(Options, name)
    return _parse(_PARSERS[name], value, origin)


def from_variable(name: str) -> str:
    """A blank variable counts as unset. Docker's --env-file and Windows' `set` keep the quotes."""
    return re.sub(r"""(?s)^(["'])(.*)\1$""", r"\2", os.environ.get(name, "").strip()).strip()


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
    check_limits()
    values = {}
    if text := from_variable("XLA_DISABLE_FUNCTIONALIZATION"):
        values["functionalize"] = not _parse(_flag, text, "XLA_DISABLE_FUNCTIONALIZATION")
    for name in _PARSERS:
        variable = f"DYNAXLA_{name.upper()}"
        if text := from_variable(variable):
            values[name] = _option(name, text, variable)
    return values


def _limit(variable: str, parser: Callable[[str], int], default: int) -> int:
    text = from_variable(variable)
    return _parse(parser, text, variable) if text else default


def cache_size_limit() -> int:
    """In bytes. The three limits hold for the whole process, so no option sets them."""
    return _limit("DYNAXLA_CACHE_SIZE", parse_bytes, DEFAULT_CACHE_SIZE)


def pool_size_limit() -> int:
    """In bytes."""
    return _limit("DYNAXLA_POOL_SIZE", parse_bytes, DEFAULT_POOL_SIZE)


def executable_limit() -> int:
    return _limit("DYNAXLA_MAX_EXECUTABLES", _positive, DEFAULT_MAX_EXECUTABLES)


def check_limits() -> None:
    """Refuse a bad limit now, and not at the first call that reaches it."""
    for limit in (cache_size_limit, pool_size_limit, executable_limit):
        limit()


def resolve(given: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if mode is not None and _plain(mode) not in _MODES:
        raise OptionError(f"unknown mode {mode!r}; torch's modes are {', '.join(_MODES)}")
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"options must be a dict, such as {{'verify': True}}, not {given!r}")
    explicit: dict[str, Any] = {}
    for name, value in (given or {}).items():
        if name in (PREVIEW, VARYING):
            explicit[name.strip("()")] = True
            continue
        name = str(name).replace("-", "_")  # Inductor takes "max-autotune" too.
        if name not in _PARSERS:
            nearest = _nearest(_plain(name), _PARSERS)
            raise OptionError(
                f"unknown dynaxla option {name!r}; did you mean {nearest!r}? "
                f"The options are {', '.join(_PARSERS)}"
            )
        if value is not None or name in _OFF_BY_DEFAULT:
            explicit[name] = _option(name, value, f"option {name!r}")
    if mode is not None and _plain(mode).startswith("max-autotune"):
        explicit["max_autotune"] = True
    if explicit.get("buckets") and explicit.setdefault("shapes", "bucket") == "exact":
        raise OptionError("option 'buckets' contradicts shapes='exact'; give only one of them")
    values = _from_environment() | explicit
    if isinstance(values.get("buckets"), dict):
        values["axis_buckets"] = tuple(sorted(values.pop("buckets").items()))
    return _with_known_axes(Options(**values))
