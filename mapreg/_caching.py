"""A property that is worked out once, and takes no lock."""

from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """`functools.cached_property` as it is from Python 3.12.

        Python 3.11's holds one lock for all instances while it computes. That makes threads take
        turns, and a process forked at such a moment waits for the lock for ever.
        """

        def __init__(self, method):
            self.method, self.__doc__ = method, method.__doc__

        def __set_name__(self, owner, name):
            self.name = name

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.name, self.method(instance))
