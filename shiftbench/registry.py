"""Things known by name: built in, registered by a user, or installed through entry points."""

from collections.abc import Callable
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points

from shiftbench.errors import InputError, unknown_name


class Registry[T]:
    """Names of one kind. Packages add to it through the group `shiftbench.<kind>s`."""

    def __init__(self, kind: str, load_builtins: Callable[[], None] | None = None) -> None:
        self.kind = kind
        self._items: dict[str, T] = {}
        self._load_builtins = load_builtins

    def add(self, name: str, item: T) -> T:
        """Register `item`. Only the module that first took a name may take it again."""
        taken = self.loaded().get(name)
        if taken is not None and taken.__module__ != item.__module__:
            raise InputError(
                f"The {self.kind} name {name!r} is taken by {taken.__module__}. Choose another."
            )
        self._items[name] = item
        return item

    def get(self, name: str) -> T:
        if name not in self.loaded():
            if name not in self._installed:
                raise unknown_name(self.kind, name, self.names())
            self._items[name] = self._installed[name].load()
        return self._items[name]

    def names(self) -> list[str]:
        return sorted({*self.loaded(), *self._installed})

    def loaded(self) -> dict[str, T]:
        """Everything but the entry points that nobody has asked for."""
        load, self._load_builtins = self._load_builtins, None
        if load:
            load()
        return self._items

    @cached_property
    def _installed(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=f"shiftbench.{self.kind}s")}
