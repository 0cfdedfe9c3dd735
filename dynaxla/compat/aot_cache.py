"""Keep plans in AOTAutograd's cache, so that a second process need not trace again.

That cache's key knows nothing of the backend and leaves out some facts that tracing reads. What
can be named goes into its tag; a graph that depends on anything else is not cached.
"""

import contextlib
import hashlib
import os
import pickle
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from dynaxla.compat import assumptions
from dynaxla.compat.artifacts import torch_cache_folder
from dynaxla.compat.operators import is_custom
from dynaxla.files import Untrusted, require_private
from dynaxla.options import warn_once

# The backward graph must be planned while these are in force, or nothing is saved.
_SETTINGS = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
_PLAIN_INPUTS = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
_FREE_BYTES_NEEDED = 64 << 20

_link: ContextVar[Callable[[Any], Any]] = ContextVar("link")

Restore = Callable[[Any, list[Any]], Any]
"""Links a plan, given its assumptions about sizes, when torch's precompile has loaded it.

Dynamo then skips the backend, so this function is pickled with the plan.
"""


class AssumptionFails(BaseException):
    """torch offered a plan that is not for these sizes.

    It would swallow an `Exception`, and then trace without storing the result.
    """


class _Output(OutputCode):
    """What AOTAutograd calls, and pickles."""

    def __init__(self, data: Any, run: Any, restore: Restore) -> None:
        self.restore = restore
        self.data = data
        self.run = run
        self._boxed_call = True

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.run(inputs)

    def prepare_for_serialization(self) -> None:
        if self.data is None:
            raise BypassAOTAutogradCache("the graph failed to compile, or depends on a float")
        try:
            with _disable_current_modes():
                pickled = pickle.dumps((assumptions.made_in(assumptions.current_env()), self.data))
        except Exception as error:
            raise BypassAOTAutogradCache(f"the plan cannot be pickled: {error}") from error
        self.data, self.run = (hashlib.sha256(pickled).digest(), pickled), None

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        checksum, pickled = self.data
        if hashlib.sha256(pickled).digest() != checksum:
            raise BypassAOTAutogradCache("the stored plan is damaged")
        with _disable_current_modes():
            conditions, data = pickle.loads(pickled)
            if _link.get(None) is None:
                self.data, self.run = None, self.restore(data, conditions)
                return
            if not assumptions.adopt(assumptions.current_env(), conditions):
                raise AssumptionFails
            self.data, self.run = None, _link.get()(data)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def obstacle(module: GraphModule, example_inputs: Sequence[Any]) -> str:
    """Why the graph must be traced anew; empty if it need not be."""
    return _obstacle_in_torch() or _obstacle_in_graph(module) or _obstacle_in(example_inputs)


def _obstacle_in_torch() -> str:
    if assumptions.current_env() is None:
        return "the graph does not come from Dynamo"
    if not config.enable_autograd_cache:
        return "torch's settings turn its cache off"
    folder = torch_cache_folder()
    if not folder or not os.access(folder, os.W_OK):
        return "torch's cache folder is read-only"
    if exposed := _exposure(folder):
        return exposed
    if shutil.disk_usage(folder).free < _FREE_BYTES_NEEDED:
        return "the disk of torch's cache folder is full"
    return ""


def _exposure(*places: Path) -> str:
    """Why another user could have put a pickle there; empty if none could."""
    try:
        for place in places:
            with contextlib.suppress(FileNotFoundError):
                require_private(place, place.lstat(), trust_own_group=True)
    except Untrusted as exposed:
        warn_once(
            f"dynaxla cannot use torch's cache of traced graphs, so the next process will trace "
            f"again: {exposed}. TORCHINDUCTOR_CACHE_DIR names another folder."
        )
        return str(exposed)
    return ""


@contextlib.contextmanager
def _in_private_folders() -> Iterator[None]:
    """torch unpickles whatever lies in a key's folder, and makes that readable by everyone."""
    located = AOTAutogradCache._get_tmp_dir_for_key
    folders: set[Path] = set()

    def checked(key: str) -> str:
        folder = Path(located(key))
        if _link.get(None) is not None:  # Otherwise the caller is another thread's backend.
            folder.parent.mkdir(mode=0o755, exist_ok=True)
            if not (exposed := _exposure(folder.parent)):
                folder.mkdir(mode=0o700, exist_ok=True)
            if exposed := exposed or _exposure(folder) or _exposure(*folder.iterdir()):
                raise BypassAOTAutogradCache(exposed)
            with contextlib.suppress(OSError):  # `load_cache_artifacts` may have made it.
                folder.chmod(0o700)
            folders.add(folder)
        return str(folder)

    try:
        with patch.object(AOTAutogradCache, "_get_tmp_dir_for_key", staticmethod(checked)):
            yield
    finally:
        for folder in folders:
            with contextlib.suppress(OSError):
                for file in folder.glob("[!.]*"):
                    file.chmod(0o600)


def _obstacle_in_graph(module: GraphModule) -> str:
    for graph in (m for m in module.modules() if isinstance(m, GraphModule)):
        for node in graph.graph.nodes:
            if is_custom(node.target):
                return f"the definition of {node.target} could change unnoticed"
            if node.op == "call_module" or (
                node.op == "get_attr"
                and not isinstance(getattr(graph, node.target, None), GraphModule)
            ):
                return "the graph holds a constant that could change unnoticed"
    return ""


def _obstacle_in(example_inputs: Sequence[Any]) -> str:
    tensors = [value for value in example_inputs if isinstance(value, torch.Tensor)]
    if any(type(t) not in _PLAIN_INPUTS or t.layout != torch.strided for t in tensors):
        return "an input is not a plain tensor"
    if any(t.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(t) for t in tensors):
        return "an input is not a plain tensor"
    # The guards that AOTAutograd adds for aliased inputs are not restored on a hit.
    if len({t.untyped_storage()._cdata for t in tensors}) < len(tensors):
        return "some inputs share memory"
    return ""


def _facts(example_inputs: Sequence[Any]) -> list[Any]:
    """What tracing reads and torch's key omits, in some version."""
    tensors = [value for value in example_inputs if isinstance(value, torch.Tensor)]
    ranges = assumptions.current_env().var_to_range
    return [
        [(t.storage_offset(), t.is_leaf, t._is_view(), t.is_inference()) for t in tensors],
        sorted((str(symbol), str(span)) for symbol, span in ranges.items() if symbol.is_integer),
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        [torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)],
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.backends.cuda.math_sdp_enabled(),
    ]


def _float_symbols(module: GraphModule) -> set[Any]:
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    values += [getattr(value, "item_memo", None) for value in values]
    floats = [value for value in values if isinstance(value, torch.SymFloat)]
    return {s for value in floats for s in value.node._expr.free_symbols if not s.is_integer}


def _assumes_a_float(floats: set[Any]) -> bool:
    """torch's cache checks guards on sizes only, so a hit would keep the float's old value."""
    env = assumptions.current_env()
    guarded = (guard.expr.free_symbols for guard in env.guards)
    return bool(floats) and not floats.isdisjoint(set(env.replacements).union(*guarded))


@contextlib.contextmanager
def serving(
    module: GraphModule,
    example_inputs: Sequence[Any],
    tag: str,
    link: Callable[[Any], Any],
    restore: Restore,
) -> Iterator[Callable[[Any], Any]]:
    """Within this, AOTAutograd caches what compilers made by the yielded function return."""
    floats = _float_symbols(module)

    def cacheable(compile_graph: Callable[[GraphModule], tuple[Any, Any]]) -> Any:
        def compiler(graph: GraphModule, _inputs: Sequence[Any]) -> _Output:
            data, run = compile_graph(graph)
            return _Output(None if _assumes_a_float(floats) else data, run, restore)

        return SerializableAOTDispatchCompiler(_Output, compiler)

    facts = hashlib.sha256(repr([tag, _facts(example_inputs)]).encode()).hexdigest()
    full_tag = f"{torch.compiler.config.cache_key_tag}:dynaxla:{facts}"
    token = _link.set(link)
    try:
        with (
            config.patch(_SETTINGS),
            torch.compiler.config.patch(cache_key_tag=full_tag),  # type: ignore[attr-defined]
            _in_private_folders(),
        ):
            yield cacheable
    finally:
        _link.reset(token)
