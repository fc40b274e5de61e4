"""Fixed features of an observation, through which a domain gives a method what it knows."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float

from toolkit.nn import Standardizer


class AbstractFeatures(eqx.Module):
    """A fixed map from a normalised observation to the networks' input. It has no weights."""

    @abstractmethod
    def __call__(self, x: Float[Array, " size"]) -> Float[Array, " features"]:
        """Compute the features.

        Args:
            x: A flat, normalised observation.

        Returns:
            A vector of any length.
        """

    def count_task_inputs(self, size: int) -> int | None:
        """Count the leading features on which rewards may depend.

        Args:
            size: Length of an observation.

        Returns:
            The count, or by default None, for all.
        """
        return None

    def make_normalizer(self, get_bounds: Callable[[], Any]) -> Standardizer | None:
        """Build a normaliser that replaces the data's statistics. It needs `has_fixed_scale`.

        Args:
            get_bounds: Returns the lower and upper bounds of an observation.

        Returns:
            The normaliser, or by default None.
        """
        return None

    @property
    def has_fixed_scale(self) -> bool:
        """Whether `make_normalizer` gives the normaliser, whose output is then not clipped."""
        return False
