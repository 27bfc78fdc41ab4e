"""Pushes and pulls of one key. Each is checked when it is made, and sent when it is called.

So a call on a list of keys sends nothing unless all of it is right.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cleave import _core
from cleave._core import Error, NotFinite
from cleave.kvstore import _arrays
from cleave.kvstore._arrays import Array
from cleave.kvstore._handle import Handle, receive

Send = Callable[[], Handle]

_FLOAT = np.dtype(np.float32)
_NOTHING = np.empty(0, _FLOAT)


def name_of(key: object) -> str:
    if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
        raise Error(f"a key is a str or an int, not a {type(key).__name__}")
    return str(key)


def is_list_of_arrays(value: object) -> bool:
    return isinstance(value, list | tuple) and any(map(_arrays.is_array, value))


def _each(value: Any) -> Sequence[Any]:
    return value if is_list_of_arrays(value) else [value]


def _ids_for_each(row_ids: object, count: int, name: str) -> list[Array]:
    lists = [_arrays.ids(each) for each in _each(row_ids)]
    if len(lists) not in (1, count):
        raise Error(f"there are {len(lists)} lists of row_ids for {count} arrays of '{name}'")
    return lists * (count // len(lists))


def _pushed(call: _core.Handle) -> Handle:
    return Handle(lambda: call.wait(_NOTHING))


class Key:
    def __init__(
        self, store: _core.KVStore, key: object, gpus: Mapping[str, int | None], among_several: bool
    ) -> None:
        self._store = store
        self._name = name_of(key)
        self._gpu = gpus.get(self._name)  # of new results
        self._shape = tuple(store.shape_of(self._name))
        # What the store checks before it sends would come too late for the keys before this one.
        self._checks_early = among_several

    def push(self, value: object, row_ids: object) -> Send:
        name = self._name
        arrays = [_arrays.floats(each, f"the value for '{name}'") for each in _each(value)]
        if self._checks_early:
            self._store.check_can_push(name)
        if row_ids is None:
            self._expect_whole()
            for array in arrays:
                self._expect(array, self._shape, "its shape is")
            total = self._checked(np.asarray(sum(arrays[1:], arrays[0])))
            return lambda: _pushed(self._store.push(name, total))
        lists = _ids_for_each(row_ids, len(arrays), name)
        for array, ids in zip(arrays, lists, strict=True):
            self._expect(array, self._shape_of_rows(ids), "a row for each id makes")
        parts = [
            array.reshape(ids.size, *self._shape[1:])
            for array, ids in zip(arrays, lists, strict=True)
        ]
        rows = self._checked(np.concatenate(parts) if len(parts) > 1 else parts[0])
        flat = np.concatenate(lists, axis=None)
        return lambda: _pushed(self._store.push_rows(name, rows, flat))

    def sit_out(self) -> Send:
        return lambda: _pushed(self._store.sit_out(self._name))

    def pull(self, out: object) -> Send:
        self._expect_whole()
        finish = self._receiver(out, self._shape)
        return lambda: _then(self._store.pull(self._name), finish)

    def pushpull(self, value: object, out: object) -> Send:
        push, pull = self.push(value, None), self.pull(out)

        def send() -> Handle:
            push()
            return pull()

        return send

    def pull_rows(self, row_ids: object, out: object, inference: bool) -> Send:
        ids = _arrays.ids(row_ids)
        finish = self._receiver(out, self._shape_of_rows(ids))
        return lambda: _then(self._store.pull_rows(self._name, ids.ravel(), inference), finish)

    def row_sparse_pull(self, row_ids: object, out: object) -> Send:
        if any(length < 0 for length in self._shape):
            raise Error(f"the table '{self._name}' has no whole shape: use pull_rows")
        targets = (
            [np.zeros(self._shape, _FLOAT)] if out is None else self._targets(out, self._shape)
        )
        # Copies, since the ids are needed again once `out` has been cleared.
        lists = [ids.flatten() for ids in _ids_for_each(row_ids, len(targets), self._name)]
        arrays = [np.empty(self._shape_of_rows(ids), _FLOAT) for ids in lists]
        sends = [self.pull_rows(*each, inference=False) for each in zip(lists, arrays, strict=True)]

        def finish(handles: list[Handle]) -> Any:
            for target, ids, rows in zip(targets, lists, [h.wait() for h in handles], strict=True):
                if out is not None:
                    target.fill(0)
                stored = (ids >= 0) & (ids < len(target))  # a padding id can be neither
                target[ids[stored]] = rows[stored]
            return self._result(targets, out)

        return lambda: _then([send() for send in sends], finish)

    def _receiver(self, out: object, shape: tuple[int, ...]) -> Callable[[_core.Handle], Any]:
        targets = [np.empty(shape, _FLOAT)] if out is None else self._targets(out, shape)

        def finish(call: _core.Handle) -> Any:
            for target in targets:
                receive(call, target)
            return self._result(targets, out)

        return finish

    def _result(self, targets: list[Array], out: object) -> Any:
        if out is None:
            return _arrays.placed(targets[0], self._gpu)
        for target, each in zip(targets, _each(out), strict=True):
            _arrays.deliver(target, each)
        return out

    def _targets(self, out: object, shape: tuple[int, ...]) -> list[Array]:
        return [_arrays.destination(each, _FLOAT, shape, self._name) for each in _each(out)]

    def _shape_of_rows(self, ids: Array) -> tuple[int, ...]:
        if not self._shape:
            raise Error(f"'{self._name}' is one number, and has no rows")
        if self._checks_early:
            self._store.check_ids(self._name, ids.ravel())
        return (*ids.shape, *self._shape[1:])

    def _checked(self, values: Array) -> Array:
        if self._checks_early and not np.isfinite(values).all():
            raise NotFinite(f"the value for '{self._name}' holds NaN or infinity")
        return values

    def _expect_whole(self) -> None:
        if self._store.is_table(self._name):
            raise Error(f"'{self._name}' is a table: push with row_ids, and use pull_rows")

    def _expect(self, array: Array, shape: tuple[int, ...], reason: str) -> None:
        if array.shape != shape:
            raise Error(
                f"cannot push an array of shape {list(array.shape)} to '{self._name}': "
                f"{reason} {list(shape)}"
            )


def _then(call: Any, finish: Callable[[Any], Any]) -> Handle:
    return Handle(lambda: finish(call))
