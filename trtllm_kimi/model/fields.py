"""The base of every group of values that a user writes: settings, and `config.json`."""

from typing import Any, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class CheckedFields(BaseModel):
    """Frozen fields that take neither NaN, infinity nor a truth value for a number."""

    # `model_copy(update=...)` checks nothing, so an instance is checked again when it is used.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, revalidate_instances="always")

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_values(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would read True as 1. Its strict mode would also refuse NumPy's integers."""
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, bool | np.bool_) and not cls._is_flag(info.field_name or ""):
                raise ValueError(f"it does not take a truth value, got {item}")
        return value

    @classmethod
    def _is_flag(cls, name: str) -> bool:
        kind = cls.model_fields[name].annotation
        return any(each is bool or isinstance(each, bool) for each in (kind, *get_args(kind)))
