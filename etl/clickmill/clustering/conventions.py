"""What scikit-learn's tools expect of an estimator, without importing scikit-learn.

That import takes longer than a fit of millions of rows, and scikit-learn need not be installed. A
program that catches its errors or changes its settings has imported it already.
"""

import inspect
import sys
from functools import cache
from importlib import import_module
from typing import Any, Self

from clickmill.arrays import Array
from clickmill.errors import UsageError

OUTPUTS = "default", "pandas", "polars"


class Clusterer:
    """The base of an estimator whose parameters are the arguments of its `__init__`."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        known = self.get_params()
        if unknown := sorted(params.keys() - known):
            raise UsageError(
                f"{type(self).__name__} has no {unknown[0]}. It has: {', '.join(known)}."
            )
        vars(self).update(params)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Chooses whether `transform` returns an array, or a frame of pandas or Polars."""
        if transform is not None:
            if transform not in OUTPUTS:
                raise UsageError(
                    f"transform must be one of {', '.join(OUTPUTS)}, not {transform!r}."
                )
            # `sklearn.base.clone` copies the attribute of this name.
            self._sklearn_output_config = {"transform": transform}
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        """Only scikit-learn calls this, as its pipelines do."""
        tags = sys.modules["sklearn.utils"]
        return tags.Tags(
            estimator_type="clusterer",
            target_tags=tags.TargetTags(required=False),
            transformer_tags=tags.TransformerTags(preserves_dtype=["float64", "float32"]),
        )

    def _as_output(self, values: Array, names: Array, given: Any) -> Any:
        """Returns the values in the chosen form. A pandas frame keeps the index of `given`."""
        output = "default"
        if hasattr(self, "_sklearn_output_config"):
            output = self._sklearn_output_config["transform"]
        elif "sklearn" in sys.modules:
            output = sys.modules["sklearn"].get_config()["transform_output"]
        if output == "pandas":
            pandas = import_module("pandas")
            index = given.index if isinstance(given, pandas.DataFrame) else None
            return pandas.DataFrame(values, index, names, copy=False)
        if output == "polars":
            return import_module("polars").DataFrame(values, names.tolist(), orient="row")
        return values


def not_fitted_error(message: str) -> UsageError:
    """Returns a UsageError that is also scikit-learn's NotFittedError, where that is in use."""
    if "sklearn" not in sys.modules:
        return UsageError(message)
    return _shared_error_class()(message)


@cache
def _shared_error_class() -> type[UsageError]:
    theirs = import_module("sklearn.exceptions").NotFittedError
    return type("NotFittedError", (UsageError, theirs), {"__module__": __name__})


def convergence_warning(message: str) -> UserWarning:
    """Returns scikit-learn's ConvergenceWarning where that is in use, and else its base."""
    if "sklearn" not in sys.modules:
        return UserWarning(message)
    warning: UserWarning = import_module("sklearn.exceptions").ConvergenceWarning(message)
    return warning
