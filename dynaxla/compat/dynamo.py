"""What Dynamo knows about a frame, in the user's terms.

All of it is for diagnostics, so a hook that this torch lacks gives an empty answer.
"""

import copy
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, ParamSpec, TypeVar

import torch
import torch._dynamo
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TORCH = os.path.dirname(torch.__file__) + os.sep
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*)_at_(\d+)")
_SPELLINGS = [
    (re.compile(r"\b___(?:as_tensor|from_numpy)\(([^()]*)\)(?:\.item\(\))?"), r"\1"),
    (re.compile(r"\b[LG]\['([^']*)'\]"), r"\1"),
    (re.compile(r"__builtins_dict___\d+"), "builtins"),
    (re.compile(r"\._modules\['(\d+)'\]"), r"[\1]"),
    (re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]"), r".\1"),
]
_GUARD_LINE = re.compile(r"[| ]*\+- ([A-Z][A-Z_]+): (.*)")


@dataclass(frozen=True)
class Frame:
    name: str = "graph"
    file: str = ""
    line: int = 0
    compile_id: str = ""
    """Dynamo's, such as ``0/1``: the frame, and its guard set."""
    code: CodeType | None = None

    @property
    def guard_set(self) -> int:
        number = self.compile_id.rpartition("/")[2]
        return int(number) if number.isdigit() else 0


def _or_else(
    default: Callable[[], Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, LookupError, TypeError):
                return default()

        return guarded

    return decorate


def in_user_terms(text: str) -> str:
    """``L['self']._modules['fc']._parameters['bias']`` becomes ``self.fc.bias``."""
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _only_passes_on(code: CodeType) -> bool:
    """Whether it looks like a decorator's wrapper, whose name would tell the user nothing."""
    variadic = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    is_hidden = "<locals>" in code.co_qualname or code.co_filename.startswith(_TORCH)
    return is_hidden and code.co_flags & variadic == variadic


@_or_else(Frame)
def current_frame() -> Frame:
    codes = TracingContext.try_get().traced_code  # type: ignore[union-attr]
    named = codes[0]
    if _only_passes_on(named):
        inner = [c for c in codes if not _only_passes_on(c) and not c.co_name.startswith("__")]
        named = next((c for c in inner if c.co_name == "forward"), inner[0] if inner else named)
    name = named.co_qualname
    if resumed := _RESUMED.search(named.co_name):
        name = f"{re.sub(r'(_at_[0-9]+)+$', '', resumed[1])} (after line {resumed[2]})"
    compile_id = str(CompileContext.current_compile_id() or "")
    return Frame(name, named.co_filename, named.co_firstlineno, compile_id, codes[0])


@_or_else(list)
def input_names(module: GraphModule) -> list[str]:
    def name_of(node: torch.fx.Node) -> str:
        source = getattr(node, "_dynamo_source", None)
        if source is None:
            return ""
        return in_user_terms(source.name() if callable(source.name) else source.name)

    return [name_of(node) for node in module.graph.find_nodes(op="placeholder")]


@_or_else(str)
def recompile_reason() -> str:
    """The guard that failed, if the frame being compiled has been compiled before."""
    reason = torch._dynamo.utils.get_metrics_context()._metrics["recompile_reason"] or ""
    return without_comment(re.sub(r"^!?[\d/]+: ", "", reason.partition("\n")[0]))


def without_comment(guard: str) -> str:
    return in_user_terms(guard.partition("  # ")[0].strip())


@_or_else(lambda: 8)
def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def _describe_break(found: Any) -> tuple[str, str]:
    frames = [f for f in found.user_stack if not f.filename.startswith(_TORCH)] or found.user_stack
    where = ""
    if frames:
        last = frames[-1]
        where = f"{last.filename}:{last.lineno}" + (f": {last.line}" if last.line else "")
    return found.reason.strip().partition("\n")[0], where


@_or_else(list)
def break_after(module: GraphModule) -> list[tuple[str, str]]:
    """The reason and line of the graph break that ends `module`, if one does."""
    found: Any = module.compile_subgraph_reason
    return [_describe_break(found)] if found.graph_break else []


@_or_else(list)
def all_breaks() -> list[tuple[str, str]]:
    """Every graph break since Dynamo was last reset, with those that made no graph."""
    return [_describe_break(found) for found in torch._dynamo.utils.graph_break_reasons]


@_or_else(list)
def guards_of(frame: Frame) -> list[tuple[str, str]]:
    """Each guard's type and code. They exist only once the backend has returned."""
    if frame.code is None:
        return []
    for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(frame.code):
        if str(entry.compile_id) == frame.compile_id:
            lines = map(_GUARD_LINE.match, str(entry.guard_manager).splitlines())
            return [(line[1], without_comment(line[2])) for line in lines if line]
    return []


def is_compiled(function: object) -> bool:
    """Whether calling `function` enters ``torch.compile``."""
    return (
        isinstance(function, torch._dynamo.OptimizedModule)
        or hasattr(function, "_torchdynamo_orig_callable")
        or getattr(function, "_compiled_call_impl", None) is not None
    )


@_or_else(dict)
def traced_variables() -> dict[str, Any]:
    """The arguments and closure of the frame being compiled."""
    return dict(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_locals)


def is_outermost_frame() -> bool:
    """Whether ``torch.compile`` called the frame being compiled, and no part of a broken one."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_compile":
        frame = frame.f_back
    while frame and frame.f_code.co_name != "compile_wrapper":
        is_torch = frame.f_code.co_filename.startswith(_TORCH)
        if not is_torch or frame.f_code.co_name in ("forward", "inner"):
            return False
        frame = frame.f_back
    return frame is not None


def uncompiled(function: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """What was given to ``torch.compile``, and with which `dynamic` and dynaxla `options`."""
    if isinstance(function, torch._dynamo.OptimizedModule):
        return function._orig_mod, _compiled_with(function.dynamo_ctx)
    wrapper = getattr(function, "_compiled_call_impl", None) or function
    if not hasattr(wrapper, "_torchdynamo_orig_callable"):
        return function, {}
    # The copy of a module that was compiled in place shares its state, and is not compiled.
    original = wrapper._torchdynamo_orig_callable if wrapper is function else copy.copy(function)
    if owner := getattr(function, "__self__", None):
        original = functools.partial(original, owner)
    context = inspect.getclosurevars(wrapper).nonlocals.get("self")
    return original, _compiled_with(context)


@_or_else(dict)
def _compiled_with(context: Any) -> dict[str, Any]:
    backend = context.callback
    while not isinstance(backend, torch._TorchCompileWrapper):
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or backend.__wrapped__
    ours = backend.kwargs if backend.compiler_name == "dynaxla" else {}
    return {"dynamic": backend.dynamic, "options": ours.get("options") or {}}
