"""What the conjugate distributions share."""

from abc import ABC, abstractmethod
from typing import Any, NoReturn, TypeAlias

import numpy as np

from mapreg._typing import Array
from mapreg.conjugate._checks import broadcast

Value: TypeAlias = float | Array


def unwrap(value: Value) -> Value:
    """Return a plain float for one distribution and an array for many."""
    return float(value) if np.ndim(value) == 0 else value


class Distribution(ABC):
    """An immutable distribution, or an array of them, whose attributes are its parameters."""

    def __init__(self, **parameters: Array) -> None:
        self.__setstate__(dict(zip(parameters, broadcast(**parameters), strict=True)))

    @abstractmethod
    def to_scipy(self) -> Any:
        """Return the same distribution as a frozen one from `scipy.stats`."""

    def interval(self, level: float = 0.95) -> tuple[Value, Value]:
        """Return the credible interval that leaves equal probability in each tail.

        Parameters
        ----------
        level : float, default=0.95
            The probability inside the interval.

        Returns
        -------
        lower, upper : float or ndarray
            The ends, each with the shape of ``mean``.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
        marginal = self._marginal()
        tail = (1 - level) / 2
        return unwrap(marginal.ppf(tail)), unwrap(marginal.isf(tail))

    def _marginal(self) -> Any:
        """Return the scipy distribution of each component on its own."""
        return self.to_scipy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling comes through here too, or it would hand back writeable arrays.
        for name, value in state.items():
            is_parameter = name != "_labels"
            vars(self)[name] = (
                unwrap(np.broadcast_to(value, np.shape(value))) if is_parameter else value
            )

    @property
    def _parameters(self) -> dict[str, Value]:
        return {name: value for name, value in vars(self).items() if name != "_labels"}

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable; update() returns a new one.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable.")

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(
            np.array_equal(value, vars(other)[name]) for name, value in self._parameters.items()
        )

    def __hash__(self) -> int:
        return hash(tuple(tuple(np.ravel(value).tolist()) for value in self._parameters.values()))

    def __repr__(self) -> str:
        parameters = ", ".join(f"{name}={value!r}" for name, value in self._parameters.items())
        return f"{type(self).__name__}({parameters})"
