"""This module provides what scikit-learn's tools expect of an estimator, without importing it.

scikit-learn need not be installed, and importing it takes longer than a fit of millions of rows. A
program that catches its errors or changes its settings has already imported it, so the code here
only has to look in `sys.modules`.
"""

import inspect
import sys
from functools import cache
from importlib import import_module
from typing import Any, Self

from clickmill.arrays import Array
from clickmill.errors import UsageError

OUTPUT_CONTAINERS = "default", "pandas", "polars"


class Clusterer:
    """A base class for estimators whose parameters are the arguments of their `__init__`."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the estimator's parameters, by name.

        Args:
            deep: This is ignored, since no parameter is itself an estimator.
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Sets parameters by name, and returns the estimator. The next fit checks their values.

        Raises:
            UsageError: A name is not a parameter of the estimator.
        """
        valid = self.get_params()
        if unknown := sorted(params.keys() - valid):
            raise UsageError(
                f"{type(self).__name__} has no parameter {unknown[0]!r}.\n"
                f"Its parameters are: {', '.join(valid)}."
            )
        vars(self).update(params)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Chooses the container that `transform` returns, and returns the estimator.

        Args:
            transform: "default" for a NumPy array, or "pandas" or "polars" for a DataFrame. None
                keeps the current choice. The result for a Dask array is always a Dask array.

        Raises:
            UsageError: `transform` is none of these.
        """
        if transform is not None:
            if transform not in OUTPUT_CONTAINERS:
                raise UsageError(
                    f"transform must be one of {', '.join(OUTPUT_CONTAINERS)}, not {transform!r}."
                )
            # `sklearn.base.clone` copies the attribute of this name.
            self._sklearn_output_config = {"transform": transform}
        return self

    def __repr__(self) -> str:
        """Shows only the parameters that differ from their defaults."""
        parameters = inspect.signature(type(self)).parameters
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(parameters[name].default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        """Returns the estimator's tags. Only scikit-learn calls this, so it is already imported."""
        utils = sys.modules["sklearn.utils"]
        return utils.Tags(
            estimator_type="clusterer",
            target_tags=utils.TargetTags(required=False),
            transformer_tags=utils.TransformerTags(preserves_dtype=["float64", "float32"]),
        )

    def _wrap_output(self, values: Array, names: Array, original_input: Any) -> Any:
        """Returns the values in the chosen container. A pandas frame keeps the input's index."""
        container = "default"
        if hasattr(self, "_sklearn_output_config"):
            container = self._sklearn_output_config["transform"]
        elif "sklearn" in sys.modules:
            container = sys.modules["sklearn"].get_config()["transform_output"]
        if container == "pandas":
            pandas = import_module("pandas")
            index = original_input.index if isinstance(original_input, pandas.DataFrame) else None
            return pandas.DataFrame(values, index, names, copy=False)
        if container == "polars":
            return import_module("polars").DataFrame(values, names.tolist(), orient="row")
        return values


def not_fitted_error(message: str) -> UsageError:
    """Returns a UsageError, which is also a NotFittedError if scikit-learn has been imported."""
    if "sklearn" not in sys.modules:
        return UsageError(message)
    return _not_fitted_error_class()(message)


@cache
def _not_fitted_error_class() -> type[UsageError]:
    sklearn_error = import_module("sklearn.exceptions").NotFittedError
    return type("NotFittedError", (UsageError, sklearn_error), {"__module__": __name__})


def convergence_warning(message: str) -> UserWarning:
    """Returns a ConvergenceWarning if scikit-learn has been imported, or else a UserWarning."""
    if "sklearn" not in sys.modules:
        return UserWarning(message)
    warning: UserWarning = import_module("sklearn.exceptions").ConvergenceWarning(message)
    return warning
