"""Find the modules that a model's callers enter, and give each a compiled `forward`."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from dynaxla.compat import dynamo
from dynaxla.optimizing.compiled import Compiled, changing_axes
from dynaxla.options import resolve

Model = TypeVar("Model", bound=torch.nn.Module)


def _is_a(module: torch.nn.Module, library: str, kind: str) -> bool:
    """Without importing the library."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], kind))


class Forward:
    """Takes the place of one module's `forward`, which PEFT calls without `__call__`."""

    is_compiled = True
    _own: Any

    def __init__(self, module: torch.nn.Module, options: Mapping[str, Any]) -> None:
        own = vars(module).get("forward")
        self._module, self._own = module, own._own if isinstance(own, Forward) else own
        self.eager = eager = self._own or type(module).forward.__get__(module)
        # Trainer and `generate` read the parameters, and torch.export the code's place.
        self.__signature__, self.__doc__ = inspect.signature(eager), eager.__doc__
        self.__name__, self.__code__ = "forward", type(module).forward.__code__

        def forward(*args: Any, **kwargs: Any) -> Any:
            return eager(*args, **kwargs)

        self._compiled = Compiled(forward, options)
        self._compiled.is_of_transformers = type(module).__module__.startswith("transformers.")
        self._call: Callable[..., Any] = self._plain
        if _is_a(module, "transformers", "PreTrainedModel") and module.can_generate():  # type: ignore[operator]
            from dynaxla.optimizing.decoding import Decoder

            self._call = Decoder(module, eager, self._compiled, options)

    def _plain(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(lambda: changing_axes([args, kwargs]), *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.eager if torch.compiler.is_compiling() else self._call)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """As after `Module.compile`, a copy is not compiled, and loads without dynaxla."""
        plain = (self._own,) if self._own else (type(self._module).forward, self._module)
        return functools.partial, plain


def _entered_by_generate(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if not _is_a(module, "transformers", "PreTrainedModel"):
        for child in module.children():
            yield from _entered_by_generate(child)
        return
    model: Any = module
    yield model
    if model.config.is_encoder_decoder:
        yield model.get_encoder()


def optimize(model: Model, /, **options: Any) -> Model:
    """Compile `model` in place, with the settings that suit it, and return it.

    Its batch and length are dynamic from the first call. For a model of transformers', this also
    covers what ``generate`` calls. The keywords are the backend's options.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"optimize takes a torch.nn.Module, not a {type(model).__name__}. Give it a "
            "pipeline's .model, and give a function to torch.compile(..., backend='dynaxla')"
        )
    if dynamo.is_compiled(model) and not isinstance(model.forward, Forward):
        raise TypeError("optimize takes a model that torch.compile has not been applied to")
    resolve(options)
    entered = list(_entered_by_generate(model))
    # PEFT's wrapper only passes the call on.
    if not (entered and _is_a(model, "peft", "PeftModel")):
        entered.insert(0, model)
    for module in dict.fromkeys(entered):
        module.forward = Forward(module, options)
    return model
