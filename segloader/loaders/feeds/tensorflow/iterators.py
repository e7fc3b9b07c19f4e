"""Datasets whose iterators are never freed on a thread that they would wait for.

Freeing a tf.data iterator waits for its running calls. A garbage collection can begin inside such
a call, and would then wait for itself. So an iterator that dies on any thread but the main one, or
one that makes iterators, is set aside. One of those threads frees it, at its next collection.

This covers a loader's dataset and whatever its methods (`map`, `prefetch` and so on) derive from
it. It holds no object but those iterators. A pipeline that only takes our dataset as an argument,
as `Dataset.zip` does, has TensorFlow's plain iterators, unless it is built inside `apply`.
"""

import functools
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_thread = threading.local()
_alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_held: list[Any] = []  # while a collection runs on a thread that may not free them
_set_aside: list[Any] = []


def guarded(dataset: Any) -> Any:
    """The same dataset, plain or distributed, with iterators that may be dropped anywhere."""
    return _extended(dataset, _Dataset)


def with_length(dataset: Any, steps: int) -> Any:
    """The same dataset, with a length that TensorFlow does not know or counts in another way."""
    is_plain = isinstance(dataset, tf.data.Dataset)
    counted = _extended(dataset, _Counted if is_plain else _CountedDistributed)
    counted._steps = steps
    return counted


class _Counted:
    _steps: int

    def cardinality(self) -> tf.Tensor:
        return tf.constant(self._steps, tf.int64)


class _CountedDistributed:
    cardinality = property(lambda self: self._steps)


class _Dataset:
    def __iter__(self) -> Any:
        iterator = super().__iter__()  # type: ignore[misc]
        if not tf.executing_eagerly():  # the graph owns it
            return iterator
        _thread.makes_iterators = True
        _set_aside.clear()
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)
        iterator = _extended(iterator, _Iterator)
        _alive[id(iterator)] = iterator
        maker = getattr(self, "segloader_maker", None)
        is_plain = isinstance(iterator, tf.data.Iterator)
        if maker is not None and is_plain and tf.config.experimental.get_synchronous_execution():
            specs = tf.nest.flatten(iterator.element_spec)
            iterator._pack, iterator._take = (
                maker.pack,
                functools.partial(
                    tf.raw_ops.IteratorGetNext,
                    iterator=tf.nest.flatten(iterator, expand_composites=True)[0],
                    output_types=[spec.dtype.as_datatype_enum for spec in specs],
                    output_shapes=[spec.shape.as_list() for spec in specs],
                ),
            )
        return iterator


class _Iterator:
    _take: Any = None
    _pack: Any = None

    def __next__(self) -> Any:
        """For a loader's own dataset, without TensorFlow's walk through the batch's structure."""
        if self._take is None or not tf.executing_eagerly():
            return super().__next__()  # type: ignore[misc]
        try:
            return self._pack(self._take())
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def __del__(self) -> None:
        if not sys.is_finalizing() and not _may_free():
            _set_aside.append(self)


def _may_free() -> bool:
    is_main = threading.get_ident() == threading.main_thread().ident
    return is_main or hasattr(_thread, "makes_iterators")


def _on_collection(phase: str, info: dict[str, int]) -> None:
    """Holding the iterators keeps a collection from finalising the parts of a running one."""
    if _may_free():
        _set_aside.clear()
    elif phase == "start":
        _held.extend(reference() for reference in _alive.valuerefs())
    else:
        _held.clear()


def _extended(original: Any, mixin: type) -> Any:
    """An object with the original's state, of a subclass. TensorFlow has no hook for this."""
    if isinstance(original, mixin):
        return original
    base: type = type(original)
    extended: Any = object.__new__(_subclass(base, mixin))
    vars(extended).update(vars(original))
    return extended


@functools.cache
def _subclass(base: type, mixin: type) -> type:
    methods = {}
    if mixin is _Dataset and issubclass(base, tf.data.Dataset):
        for name, method in vars(tf.data.Dataset).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                methods[name] = _deriving(getattr(base, name))
    return type(base.__name__, (mixin, base), methods)


def _deriving(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def derive(*arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        return guarded(result) if isinstance(result, tf.data.Dataset) else result

    return derive
