"""Make a finished Plan read-only, since threads, caches and executables all share it."""

import dataclasses
from typing import Any

from torch.fx.immutable_collections import immutable_dict, immutable_list


class Freezable:
    """A record that passes may change, until `make_read_only` has reached it.

    `dataclasses.replace` gives a copy whose own fields can be set again.
    """

    _is_frozen = False

    def __setattr__(self, name: str, value: Any) -> None:
        self._require_thawed(name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._require_thawed(name)
        object.__delattr__(self, name)

    def _require_thawed(self, name: str) -> None:
        if self._is_frozen:
            where = f"{type(self).__name__}.{name}"
            raise dataclasses.FrozenInstanceError(f"cannot change {where} in a finished Plan")


def make_read_only(value: Any) -> Any:
    """Lock every record that `value` reaches, in place. Lists and dicts are replaced."""
    kind = type(value)
    if isinstance(value, Freezable):
        if not value._is_frozen:
            fields = vars(value)
            fields.update(
                {name: make_read_only(field) for name, field in fields.items()}, _is_frozen=True
            )
    elif kind in (list, immutable_list):
        return immutable_list(map(make_read_only, value))
    elif kind is tuple:
        return tuple(map(make_read_only, value))
    elif kind in (dict, immutable_dict):
        return immutable_dict(
            {make_read_only(key): make_read_only(item) for key, item in value.items()}
        )
    return value
