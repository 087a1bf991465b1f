"""The exception hierarchy of the ops, the service and the SDK, and helpers for error messages."""

import difflib
import itertools
import reprlib
from collections.abc import Iterable

# These limit a suggestion to a few milliseconds. Substring searches narrow down the scanned names,
# and `difflib` compares only the ends of the rest, up to a total of `_get_comparison_cost`.
_MAX_SCANNED_NAMES = 1 << 14
_MAX_SCANNED_LENGTH = 256
_FRAGMENT_COUNT = 8
_MAX_COMPARED_LENGTH = 48
_MAX_COMPARISON_COST = 40_000
_MAX_LISTED_NAMES = 16


class Error(Exception):
    """The base exception. `code` is a machine-readable error code, and `status` an HTTP status."""

    status = 500

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class RequestError(Error, ValueError):
    """The request is invalid, so a retry would fail too."""

    status = 422

    def __new__(cls, code: str, message: str) -> "RequestError":
        is_index_error = cls is RequestError and code in ("invalid_index", "invalid_axis")
        return super().__new__(IndexingError if is_index_error else cls, code, message)


class IndexingError(RequestError, IndexError):
    """A `RequestError` for an index or an axis, for which Python expects an `IndexError`."""


class AccessError(Error):
    """The request has no valid API key, or its host or origin is not allowed."""

    status = 401


class NotFoundError(Error):
    """The named resource does not exist."""

    status = 404


class LimitError(Error):
    """The request exceeds one of the service's limits."""

    status = 413


class UnavailableError(Error):
    """The service is overloaded or unreachable. A retry may succeed."""

    status = 503


class BusyError(UnavailableError):
    """Other requests occupy the memory or the queue slot that this request needs."""

    status = 429


class DeadlineError(Error):
    """The request exceeded its timeout."""

    status = 504


class error_context:
    """A context manager that prepends `prefix` to the message of any `Error` raised inside it."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Error):
            error.message = f"{self._prefix}: {error.message}"
            error.args = (error.code, error.message)


_bounded_repr = reprlib.Repr(maxstring=140, maxlevel=3)


def format_value(value: object) -> str:
    """Return the `repr` of a user-supplied `value`, truncated to fit in an error message."""
    return _bounded_repr.repr(value)


def format_unknown_name(category: str, name: str, valid_names: Iterable[str]) -> str:
    """Return the message for an unknown `name`, with suggestions from `valid_names`.

    `category` is the kind of the name, such as "op" or "dtype".
    """
    choices = list(itertools.islice(valid_names, _MAX_SCANNED_NAMES))
    message = f"unknown {category} {format_value(name)}"
    if close_matches := _find_close_matches(name[:_MAX_SCANNED_LENGTH], choices):
        return f"{message}; did you mean {' or '.join(map(repr, close_matches))}?"
    if 0 < len(choices) <= _MAX_LISTED_NAMES and max(map(len, choices)) <= _MAX_SCANNED_LENGTH:
        return f"{message}; the choices are {', '.join(choices)}"
    return message


def _find_close_matches(name: str, choices: list[str]) -> list[str]:
    """Return up to three of `choices` that are similar to `name`, the most similar first."""
    choices = [choice for choice in choices if len(choice) <= _MAX_SCANNED_LENGTH]
    fragment_length = max(-(-len(name) // _FRAGMENT_COUNT), 2)
    for start in range(0, len(name), fragment_length):
        if _count_comparable_choices(name, choices) == len(choices):
            break
        # Fragments overlap, so that their order matters. One that has the typo matches nothing.
        fragment = name[max(start - 1, 0) : start + fragment_length]
        choices = [choice for choice in choices if fragment in choice] or choices
    compared = choices[: _count_comparable_choices(name, choices)]
    choices_by_end = {choice[-_MAX_COMPARED_LENGTH:].lower(): choice for choice in compared}
    matches = difflib.get_close_matches(name[-_MAX_COMPARED_LENGTH:].lower(), choices_by_end)
    return [choices_by_end[match] for match in matches]


def _count_comparable_choices(name: str, choices: list[str]) -> int:
    """Return how many of the first `choices` can be compared with `name` within the cost limit."""
    total_cost = 0
    for index, choice in enumerate(choices):
        total_cost += _get_comparison_cost(name) * _get_comparison_cost(choice)
        if total_cost > _MAX_COMPARISON_COST:
            return index
    return len(choices)


def _get_comparison_cost(name: str) -> int:
    """Return the factor that `name` contributes to the time of comparing two names."""
    return min(len(name), _MAX_COMPARED_LENGTH) + 3
