"""Make the calls of transformers' `generate` alike, so that they share graphs.

A prompt meets an empty cache, and is compiled as it comes. Every later call, and a prompt of one
token, runs on the buffers of a `Store`, and returns only the new rows.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from dynaxla import targets
from dynaxla.compat import hints
from dynaxla.optimizing import kv_store
from dynaxla.optimizing.compiled import Axes, Compiled, changing_axes
from dynaxla.optimizing.kv_store import Store
from dynaxla.options import resolve

_CACHE_KEYWORDS = ("cache", "past_key_values")
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
# Attention weights would show the store's empty rows.
_NEEDS_TRUE_LENGTH = "output_attentions"

_stores: weakref.WeakKeyDictionary[Cache, Store] = weakref.WeakKeyDictionary()


class _StoredLayer(cache_utils.StaticLayer):
    """Only ever traced. It writes to no input, and so attention reads the buffers in place."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, filled: torch.Tensor) -> None:
        self.keys, self.values, self.cumulative_length = keys, values, filled
        self.max_cache_len, self.is_initialized = keys.shape[2], True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        self.new = keys, values
        rows = torch.arange(keys.shape[2], device=keys.device) + self.cumulative_length
        old: Any = self.keys, self.values
        return tuple(a.index_copy(2, rows, b.to(a.dtype)) for a, b in zip(old, self.new))  # noqa: B905


def _stepping(eager: Callable[..., Any], keyword: str, mask: str) -> Callable[..., Any]:
    def step(keys: Any, values: Any, filled: Any, cross: Cache | None, kwargs: Any) -> Any:
        # Comparing them leaves Dynamo one symbol for the batch, and one for the length.
        for buffer in (*keys, *values):
            if (buffer.shape[0], buffer.shape[2]) != tuple(kwargs[mask].shape):
                raise ValueError("the attention mask does not fit the cache")
        layers = [_StoredLayer(*pair, filled) for pair in zip(keys, values)]  # noqa: B905
        cache = Cache(layers=layers)  # type: ignore[arg-type]
        cache = cache if cross is None else EncoderDecoderCache(cache, cross)
        output = eager(**kwargs, **{keyword: cache})
        items = enumerate(output) if isinstance(output, tuple) else output.items()
        fields = {name: ... if isinstance(value, Cache) else value for name, value in items}
        new = [torch.stack([layer.new[side] for layer in layers]) for side in range(2)]
        return type(output), fields, new

    return step


def _layers(cache: Any) -> Iterator[Any]:
    if isinstance(cache, EncoderDecoderCache):
        yield from _layers(cache.self_attention_cache)
        yield from _layers(cache.cross_attention_cache)
    else:
        yield from getattr(cache, "layers", ())


def _cache_axes(cache: Any, axes: Sequence[int]) -> Axes:
    for layer in _layers(cache):
        for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            if isinstance(tensor, torch.Tensor) and tensor.ndim == 4:
                yield tensor, axes


def _is_plain(cache: Any) -> bool:
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    layers = cache.layers
    return all(type(x) in _PLAIN_LAYERS and not getattr(x, "record_past", False) for x in layers)


def _is_uniform(layers: Sequence[Any]) -> bool:
    """Whether one store can hold them all."""

    def kind(layer: Any) -> Any:
        if not layer.is_initialized or layer.keys.ndim != 4 or type(layer.keys) is not torch.Tensor:
            return None
        sides = [(x.dtype, *x.shape[:2], x.shape[3]) for x in (layer.keys, layer.values)]
        return str(layer.keys.device) == targets.HOST and (layer.get_seq_length(), *sides)

    kinds = set(map(kind, layers))
    return len(kinds) == 1 and all(kinds)


class Decoder:
    """The `forward` of a model that can generate."""

    def __init__(
        self, model: Any, eager: Callable[..., Any], whole: Compiled, options: Mapping[str, Any]
    ) -> None:
        self._model, self._eager, self._whole = model, eager, whole
        self._parameters = list(inspect.signature(eager).parameters)
        self._prefix = "decoder_" if model.config.is_encoder_decoder else ""
        config = model.config.get_text_config(decoder=True)
        self._lengths = kv_store.lengths_for(getattr(config, "max_position_embeddings", None))
        self._empty_rows: dict[Any, list[tuple[torch.Tensor, ...]]] = {}
        """For each layer, keys and values like the last prompt's, of no batch and no length."""
        resolved = resolve(options)
        self._has_store = hints.can_trace_static_cache(model) and not targets.requested(resolved)
        buckets = {"keys[0][0]": kv_store.BATCHES, "keys[0][2]": self._lengths}
        own = {**options, "buckets": buckets if resolved.shapes == "bucket" else None}
        mask = f"{self._prefix}attention_mask"
        self._steps = {
            name: Compiled(_stepping(eager, name, mask), own, f"{type(model).__name__}.step")
            for name in _CACHE_KEYWORDS
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        keyword = next((k for k in _CACHE_KEYWORDS if isinstance(kwargs.get(k), Cache)), "")
        if not keyword or len(args) > 1 or (args and self._parameters[0] in kwargs):
            return self._whole(lambda: changing_axes([args, kwargs]), *args, **kwargs)
        cache = kwargs.pop(keyword)
        kwargs = self._alike(dict(zip(self._parameters, args, strict=False)) | kwargs, cache)
        own, cross = cache, None
        if type(cache) is EncoderDecoderCache:
            own, cross = cache.self_attention_cache, cache.cross_attention_cache
        if not self._can_store(own, kwargs):
            return self._as_it_comes(keyword, cache, kwargs)
        batch, rows = self._tokens(kwargs).shape[:2]
        if not own.get_seq_length():
            known = self._empty_rows.get(self._precision())
            if rows > 1 or cross is not None or not known:
                # Only a call shows what the layers hold, and for one token eager is quick.
                is_quick = rows == 1 and cross is None and known is None
                call = self._eager if is_quick else None
                return self._prompt(call, keyword, cache, kwargs)
            for index, pair in enumerate(known):
                own.update(*(x.new_empty(batch, *x.shape[1:]) for x in pair), index)
        if not (store := self._store(own, cross, rows)):
            return self._as_it_comes(keyword, cache, kwargs)
        return self._step(keyword, cache, own, cross, store, kwargs)

    def _precision(self) -> Any:
        is_cast = torch.is_autocast_enabled(targets.HOST)
        return self._model.dtype, is_cast and torch.get_autocast_dtype(targets.HOST)

    def _tokens(self, kwargs: Mapping[str, Any]) -> Any:
        ids = kwargs.get(f"{self._prefix}input_ids")
        return kwargs.get(f"{self._prefix}inputs_embeds") if ids is None else ids

    def _alike(self, kwargs: dict[str, Any], cache: Cache) -> dict[str, Any]:
        """In one order, with plain strides, and with the mask that `generate` may have dropped."""
        tokens, name = self._tokens(kwargs), f"{self._prefix}attention_mask"
        if kwargs.get(name) is None and name in self._parameters and tokens is not None:  # noqa: SIM102
            if tokens.ndim > 1 and isinstance(past := cache.get_seq_length(), int):
                shape = len(tokens), past + tokens.shape[1]
                kwargs[name] = torch.ones(shape, dtype=torch.long, device=tokens.device)

        def plain(value: Any) -> Any:
            is_index = isinstance(value, torch.Tensor) and not value.is_floating_point()
            return value.clone(memory_format=torch.contiguous_format) if is_index else value

        return {name: plain(kwargs[name]) for name in sorted(kwargs) if kwargs[name] is not None}

    def _can_store(self, own: Cache, kwargs: Mapping[str, Any]) -> bool:
        mask = kwargs.get(f"{self._prefix}attention_mask")
        return (
            self._has_store
            and not torch.is_grad_enabled()
            and kwargs.get("use_cache", True)
            and not kwargs.get(_NEEDS_TRUE_LENGTH, getattr(self._model.config, _NEEDS_TRUE_LENGTH))
            and _is_plain(own)
            and isinstance(mask, torch.Tensor)
            and (tokens := self._tokens(kwargs)) is not None
            and tokens.numel() > 0
            and mask.shape == (len(tokens), own.get_seq_length() + tokens.shape[1])
        )

    def _as_it_comes(self, keyword: str, cache: Cache, kwargs: dict[str, Any]) -> Any:
        def changing() -> Axes:
            yield from changing_axes([kwargs])
            yield from _cache_axes(cache, [0])
            yield from _cache_axes(getattr(cache, "self_attention_cache", cache), [2])

        return self._whole(changing, **kwargs, **{keyword: cache})

    def _prompt(
        self, eager: Callable[..., Any] | None, keyword: str, cache: Any, kwargs: dict[str, Any]
    ) -> Any:
        output = (
            eager(**kwargs, **{keyword: cache})
            if eager
            else self._as_it_comes(keyword, cache, kwargs)
        )
        if type(cache) is DynamicCache and self._precision() not in self._empty_rows:
            layers: Any = cache.layers if _is_uniform(cache.layers) else []
            self._empty_rows[self._precision()] = [
                tuple(x[:0, :, :0].clone() for x in (layer.keys, layer.values)) for layer in layers
            ]
        return output

    def _store(self, own: Cache, cross: Cache | None, rows: int) -> Store | None:
        if (store := _stores.get(own)) and store.serves(own.layers, rows):
            return store
        needed = own.get_seq_length() + rows
        if not _is_uniform(own.layers) or needed > self._lengths[-1]:
            return None
        if cross is not None and not (_is_plain(cross) and _is_uniform(cross.layers)):
            return None
        for layer in _layers(cross):
            layer.keys, layer.values = map(kv_store.with_spare_rows, (layer.keys, layer.values))
        _stores[own] = Store(own.layers, next(n for n in self._lengths if n >= needed))
        return _stores[own]

    def _step(
        self, keyword: str, cache: Cache, own: Cache, cross: Any, store: Store, kwargs: Any
    ) -> Any:
        name = f"{self._prefix}attention_mask"
        kwargs[name] = torch.nn.functional.pad(
            mask := kwargs[name], (0, store.capacity - mask.shape[1])
        )

        def changing() -> Axes:
            yield from changing_axes([kwargs])
            yield from ((buffer, [0, 2]) for side in store.buffers for buffer in side)
            # The encoder's length changes with its mask. Whisper has none, and a fixed length.
            yield from _cache_axes(cross, [0, 2] if "attention_mask" in kwargs else [0])

        filled = torch.tensor(store.filled, device=targets.HOST)
        kind, fields, new = self._steps[keyword](changing, *store.buffers, filled, cross, kwargs)
        store.append(own.layers, new)
        fields = {name: cache if value is ... else value for name, value in fields.items()}
        return tuple(fields.values()) if kind is tuple else kind(**fields)
