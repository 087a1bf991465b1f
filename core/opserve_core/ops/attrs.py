"""Validates attrs against the annotations of an op's parameters."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from opserve_core.errors import RequestError, format_unknown_name, format_value

_NUMBER_PATTERN = re.compile(
    r"[-+]?([0-9]*\.?[0-9]+(e[-+]?[0-9]{1,2})?|inf|infinity|nan)", re.IGNORECASE
)


class AttrValidator:
    """Validates and converts the attrs that correspond to `parameters`."""

    def __init__(self, parameters: Sequence[inspect.Parameter]) -> None:
        self.parameters = {p.name: p for p in parameters}
        self._adapters = {p.name: TypeAdapter[Any](p.annotation) for p in parameters}

    def validate_attrs(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Return `attrs` converted to their declared types, or raise `RequestError`."""
        self.validate_names(attrs)
        return {name: self._convert_value(name, value) for name, value in attrs.items()}

    def validate_names(self, attrs: Mapping[str, Any]) -> None:
        """Raise `RequestError` if `attrs` has an unknown name or lacks a required one."""
        for name in attrs:
            if name not in self.parameters:
                message = format_unknown_name("attr", name, self.parameters)
                raise RequestError(
                    "unknown_attr", message + "; it takes none" * (not self._adapters)
                )
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty and name not in attrs:
                raise RequestError("missing_attr", f"attr {name!r} is required")

    def get_schema(self, name: str) -> dict[str, Any]:
        """Return the JSON schema of the attr `name`."""
        return self._adapters[name].json_schema()

    def _convert_value(self, name: str, value: Any) -> Any:
        try:
            converted = self._adapters[name].validate_python(value)
        except ValidationError as error:
            raise RequestError(
                "invalid_attr",
                f"attr {name}{_describe_validation_error(error)} (got {format_value(value)})",
            ) from None
        if not _is_allowed_conversion(value, converted):
            expected = "true or false" if self.parameters[name].annotation is bool else "numbers"
            raise RequestError(
                "invalid_attr", f"attr {name} takes {expected} (got {format_value(value)})"
            )
        return converted


def _describe_validation_error(error: ValidationError) -> str:
    """Describe `error`, as the text that follows the attr's name in a message.

    For a union, the most deeply nested error belongs to the variant that the user intended.
    """

    def format_location(details: ErrorDetails) -> str:
        return "".join(f"[{index}]" for index in details["loc"] if isinstance(index, int))

    deepest = max(error.errors(), key=lambda details: len(format_location(details)))
    if deepest["type"] == "missing":
        return f"{format_location(deepest)} is missing"
    error_kinds = [details["type"].partition("_")[0] for details in error.errors()]
    if not format_location(deepest) and "float" in error_kinds:
        return " must be a number"
    if deepest["type"] == "tuple_type":
        return f"{format_location(deepest)} must be a list, such as a pair for each axis"
    return f"{format_location(deepest)} is invalid: {deepest['msg']}"


def _is_allowed_conversion(value: object, converted: Any) -> bool:
    """Return whether pydantic converted `value` to `converted` by a rule that attrs allow.

    Its lax mode would also read "no" as false, true as 1, and "1_0" as 10.
    """
    if isinstance(value, list | tuple):
        return all(map(_is_allowed_conversion, value, converted))
    if isinstance(value, str) and isinstance(converted, int | float):
        return not isinstance(converted, bool) and bool(_NUMBER_PATTERN.fullmatch(value))
    return isinstance(value, bool) == isinstance(converted, bool)
