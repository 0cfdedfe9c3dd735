"""What Dynamo knows about a frame, in the user's terms.

A graph may reach the backend without Dynamo. A question about its frame then gets an empty answer.
"""

import copy
import functools
import inspect
import itertools
import os
import re
import site
import time
import traceback
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any, ParamSpec, TypeVar

import torch
import torch._dynamo
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule

from dynaxla.compat.frames import Frame as Frame

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*)_at_(\d+)")
_SPELLINGS = [
    (re.compile(r"\b___(?:as_tensor|from_numpy)\(([^()]*)\)(?:\.item\(\))?"), r"\1"),
    (re.compile(r"\b[LG]\['([^']*)'\]"), r"\1"),
    (re.compile(r"__builtins_dict___\d+"), "builtins"),
    (re.compile(r"\._modules\['(\d+)'\]"), r"[\1]"),
    (re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]"), r".\1"),
]
_GUARD_LINE = re.compile(r"[| ]*\+- ([A-Z][A-Z_]+): (.*)")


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


def _locals() -> dict[str, Any]:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_locals


@_or_else(lambda: None)
def _wrapped_by(wrapper: CodeType) -> tuple[str, CodeType, tuple[str, ...]] | None:
    """The name and code of what a wrapper calls, and the parameters that take its ``*args``."""
    held = [_locals().get(name) for name in wrapper.co_freevars]
    kinds = (torch.nn.Module, FunctionType, MethodType)
    inner: list[Any] = [
        v for v in held if isinstance(v, kinds) and getattr(v, "__code__", 0) is not wrapper
    ]
    if len(inner) != 1:
        return None
    owner = getattr(inner[0], "__self__", inner[0])
    is_module = isinstance(owner, torch.nn.Module) and (
        owner is inner[0] or inner[0].__name__.endswith("call_impl")
    )
    function = inspect.unwrap(type(owner).forward if is_module else inner[0])
    code = function.__code__
    if _only_passes_on(code):
        return None
    name = f"{type(owner).__name__}.forward" if is_module else code.co_qualname
    taken = wrapper.co_argcount + (is_module or isinstance(inner[0], MethodType))
    return name, code, code.co_varnames[taken : code.co_argcount]


@_or_else(Frame)
def current_frame() -> Frame:
    codes = TracingContext.try_get().traced_code  # type: ignore[union-attr]
    named = codes[0]
    compile_id = str(CompileContext.current_compile_id() or "")
    if _only_passes_on(named):
        if wrapped := _wrapped_by(named):
            name, code, parameters = wrapped
            return Frame(name, code.co_filename, code.co_firstlineno, compile_id, named, parameters)
        inner = [c for c in codes if not _only_passes_on(c) and not c.co_name.startswith("__")]
        named = next((c for c in inner if c.co_name == "forward"), inner[0] if inner else named)
    name = named.co_qualname
    if resumed := _RESUMED.search(named.co_name):
        name = f"{re.sub(r'(_at_[0-9]+)+$', '', resumed[1])} (after line {resumed[2]})"
    return Frame(name, named.co_filename, named.co_firstlineno, compile_id, codes[0])


def input_names(module: GraphModule) -> list[str]:
    frame, inputs = current_frame(), module.graph.find_nodes(op="placeholder")
    sources = (getattr(node, "_dynamo_source", None) for node in inputs)
    return [frame.in_own_terms(in_user_terms(source.name)) if source else "" for source in sources]


@_or_else(str)
def recompile_reason() -> str:
    """The guard that failed, if the frame being compiled has been compiled before."""
    reason = torch._dynamo.utils.get_metrics_context()._metrics["recompile_reason"] or ""
    guard = without_comment(re.sub(r"^!?[\d/]+: ", "", reason.partition("\n")[0]))
    return current_frame().in_own_terms(guard)


def start_of_tracing() -> float:
    """When Dynamo began on the frame being compiled, long before it calls a backend."""
    context = torch._dynamo.utils.get_metrics_context()
    return context._start_time_ns / 1e9 if context.in_progress() else time.time()


@_or_else(bool)
def is_tracing_a_call() -> bool:
    """Not so when a graph is compiled ahead, or is given to the backend directly."""
    return bool(_locals() is not None and TracingContext.try_get())


def seconds_in_all() -> float:
    """Spent on all frames since Dynamo was last reset, with those that gave no graph."""
    return torch._dynamo.utils.cumulative_time_spent_ns.get("entire_frame_compile", 0) / 1e9


@_or_else(bool)
def accepts_current_call(other: Frame) -> bool:
    """Whether the guards of `other` hold for the call that is being compiled."""
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(other.code)  # type: ignore[arg-type]
    own = [entry for entry in entries if str(entry.compile_id) == other.compile_id]
    return any(entry.guard_manager.check(_locals()) for entry in own)


def library_caller() -> str:
    """The library function, such as generate, that made the call being traced for the user."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    entries = [at for at, code in enumerate(codes) if code.co_name == "compile_wrapper"]
    callers = codes[entries[-1] :] if entries else []
    others = (code for code in callers if not code.co_filename.startswith((_TORCH, _OURS)))
    chain = list(itertools.takewhile(lambda code: code.co_filename.startswith(_LIBRARIES), others))
    named = [code.co_qualname for code in chain if "<" not in code.co_qualname]
    return re.sub(r"^\w+\.(?=generate$)", "", named[-1]) if named else ""


def given_arguments() -> frozenset[str]:
    """The names of those that the frame being compiled got, other than None."""
    variables = traced_variables()
    keywords = variables.get("kwargs")
    given = variables | keywords if type(keywords) is dict else variables
    positional = given["args"] if type(given.get("args")) is tuple else ()
    frame = current_frame()
    given |= {frame.in_own_terms(f"args[{at}]"): value for at, value in enumerate(positional)}
    return frozenset(name for name, value in given.items() if value is not None)


def is_dynamic() -> bool:
    """Whether the frame is being compiled with ``dynamic=True``."""
    return not torch._dynamo.config.assume_static_by_default


def is_switched_off() -> bool:
    stance = torch._dynamo.eval_frame._stance.stance
    by_variable = os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return by_variable or torch._dynamo.config.disable or stance != "default"


def was_asked_for_dynaxla() -> bool:
    """Whether ``torch.compile`` has looked this backend up by its name."""
    return "dynaxla" in torch._dynamo.backends.registry._COMPILER_FNS


def without_comment(guard: str) -> str:
    return in_user_terms(guard.partition("  # ")[0].strip())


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
            return [(m[1], frame.in_own_terms(without_comment(m[2]))) for m in lines if m]
    return []


def is_optimized(function: object) -> bool:
    """Whether it is a module that `dynaxla.optimize` has compiled, or such a module's forward."""
    forward = vars(function).get("forward") if isinstance(function, torch.nn.Module) else function
    return getattr(type(forward), "is_compiled", False) is True


def is_compiled(function: object) -> bool:
    """Whether calling `function` enters ``torch.compile``."""
    return (
        isinstance(function, torch._dynamo.OptimizedModule)
        or hasattr(function, "_torchdynamo_orig_callable")
        or getattr(function, "_compiled_call_impl", None) is not None
        or is_optimized(function)
    )


@_or_else(dict)
def traced_variables() -> dict[str, Any]:
    """The arguments and closure of the frame being compiled."""
    return dict(_locals())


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
    return stated_for(context.callback)


@_or_else(dict)
def stated_for(backend: Any) -> dict[str, Any]:
    """From Dynamo's callback, which wraps the backend. Empty unless ``torch.compile`` made it."""
    while not isinstance(backend, torch._TorchCompileWrapper):
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or backend.__wrapped__
    ours = backend.kwargs if backend.compiler_name == "dynaxla" else {}
    return {"dynamic": backend.dynamic, "options": ours.get("options") or {}}


def enters_dynamo(function: object) -> bool:
    """As `is_compiled`, but not for the many wrappers that only turn Dynamo off."""
    return is_compiled(function) and not getattr(function, "_torchdynamo_disable", False)


_order_is_fixed = False


def fix_search_order(fixed: bool = True) -> None:
    """Stop Dynamo from reordering its graphs by their last use. It has one switch for all backends.

    A thread that searches the list while another reorders it can miss a graph, and trace it again.
    """
    global _order_is_fixed
    if fixed != _order_is_fixed:
        torch._C._dynamo.eval_frame._set_lru_cache(not fixed)  # type: ignore[attr-defined]
        _order_is_fixed = fixed
