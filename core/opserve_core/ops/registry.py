"""The op registry. An op's inputs, attrs and documentation are derived from its function."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from opserve_core.dtypes import Number
from opserve_core.errors import NotFoundError, RequestError, error_context, format_unknown_name
from opserve_core.ir.node import Node
from opserve_core.primitives.constants import WeakScalar
from opserve_core.primitives.dynamic_size import SizeResolver

if TYPE_CHECKING:
    from opserve_core.ops.attrs import AttrValidator

OpFunction = Callable[..., Node | tuple[Node, ...]]

# The attr that names the optional inputs of a call, when they are not the first ones declared.
GIVEN = "given"
# The keyword-only parameter through which an op with a data-dependent size gets a `SizeResolver`.
_SIZE_RESOLVER = "size_resolver"


@dataclass(frozen=True)
class Op:
    """A registered op. The `Node` parameters of `function` are inputs, and the others are attrs.

    `Node | None` declares an optional input, which may also be passed as an attr if it is a scalar.
    `Sequence[Node]` or `*args: Node` declares a variadic input, which takes all remaining inputs.

    With `accepts_device`, the SDK's function for the op also takes the array API's `device`
    keyword, which selects where the call runs and is not an attr.
    """

    function: OpFunction
    accepts_device: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def doc(self) -> str:
        """The function's docstring, without its example."""
        return (inspect.getdoc(self.function) or "").partition("\n\n>>> ")[0]

    @cached_property
    def signature(self) -> inspect.Signature:
        """The public signature, which has the inputs and the attrs but no `size_resolver`."""
        signature = inspect.signature(self.function)
        parameters = [p for p in signature.parameters.values() if p.name != _SIZE_RESOLVER]
        return signature.replace(parameters=parameters)

    @cached_property
    def _takes_size_resolver(self) -> bool:
        return _SIZE_RESOLVER in inspect.signature(self.function).parameters

    @cached_property
    def required_inputs(self) -> tuple[str, ...]:
        """The names of the required inputs, in order."""
        return self._get_parameter_names(
            lambda p: p.annotation is Node and p.kind is not p.VAR_POSITIONAL
        )

    @cached_property
    def optional_inputs(self) -> tuple[str, ...]:
        return self._get_parameter_names(lambda p: p.annotation == Node | None)

    @cached_property
    def variadic_input(self) -> str | None:
        """The name of the variadic input, or None if there is none."""
        names = self._get_parameter_names(
            lambda p: p.annotation == Sequence[Node] or p.kind is p.VAR_POSITIONAL
        )
        return names[0] if names else None

    @cached_property
    def output_count(self) -> int | None:
        """The number of outputs, or None if it depends on the call."""
        annotation = self.signature.return_annotation
        outputs = getattr(annotation, "_fields", typing.get_args(annotation))
        return None if ... in outputs else len(outputs) or 1

    @cached_property
    def attr_validator(self) -> "AttrValidator":
        """The validator of the attrs, including optional inputs that are passed as scalars."""
        from opserve_core.ops.attrs import AttrValidator  # pydantic is slow to import

        attrs = [
            p.replace(annotation=Number | None) if p.name in self.optional_inputs else p
            for p in self.signature.parameters.values()
            if p.name not in (*self.required_inputs, self.variadic_input)
        ]
        if len(self.optional_inputs) > 1:
            kind = inspect.Parameter.KEYWORD_ONLY
            names = Sequence[typing.Literal[self.optional_inputs]]  # type: ignore[name-defined]
            attrs.append(inspect.Parameter(GIVEN, kind, default=None, annotation=names | None))
        return AttrValidator(attrs)

    def check_input_count(self, count: int) -> None:
        """Raise `RequestError` unless the op accepts `count` inputs."""
        max_count = (
            count if self.variadic_input else len(self.required_inputs) + len(self.optional_inputs)
        )
        if not len(self.required_inputs) <= count <= max_count:
            optional_names = [f"optional {name}" for name in self.optional_inputs]
            optional_names += [f"{self.variadic_input}..."] if self.variadic_input else []
            check_input_count(self.required_inputs, count, optional_names)

    def apply(
        self,
        inputs: Sequence[Node],
        attrs: Mapping[str, Any],
        size_resolver: SizeResolver | None = None,
    ) -> list[Node]:
        """Validate the `inputs` and `attrs` of a call, and return its output nodes.

        Raise `UnresolvedSize` for a data-dependent size that `size_resolver` does not supply.
        """
        with error_context(self.name):
            self.check_input_count(len(inputs))
            arguments = self.attr_validator.validate_attrs(attrs)
            arguments |= self._bind_inputs(inputs, arguments)
            bound = inspect.BoundArguments(self.signature, arguments)
            bound.apply_defaults()
            keywords = bound.kwargs
            if self._takes_size_resolver:
                keywords[_SIZE_RESOLVER] = size_resolver or SizeResolver()
            result = self.function(*bound.args, **keywords)
        return list(result) if isinstance(result, tuple) else [result]

    def _bind_inputs(self, inputs: Sequence[Node], attrs: dict[str, Any]) -> dict[str, Any]:
        """Map parameter names to `inputs` and to the scalar inputs in `attrs`. Pops `GIVEN`."""
        bound_inputs: dict[str, Any] = dict(zip(self.required_inputs, inputs, strict=False))
        extra_inputs = inputs[len(self.required_inputs) :]
        if self.variadic_input:
            return {**bound_inputs, self.variadic_input: extra_inputs}
        bound_inputs |= {
            name: WeakScalar(attrs[name])()
            for name in self.optional_inputs
            if attrs.get(name) is not None
        }
        unbound_names = [name for name in self.optional_inputs if name not in bound_inputs]
        extra_count = len(extra_inputs)
        names = attrs.pop(GIVEN, None) or unbound_names[:extra_count]
        if len(set(names) - bound_inputs.keys()) != extra_count or len(names) != extra_count:
            raise RequestError(
                "input_count",
                f"each of {', '.join(self.optional_inputs)} must be one input, "
                "one attr, or omitted",
            )
        return bound_inputs | dict(zip(names, extra_inputs, strict=True))

    def _get_parameter_names(
        self, predicate: Callable[[inspect.Parameter], bool]
    ) -> tuple[str, ...]:
        return tuple(name for name, p in self.signature.parameters.items() if predicate(p))


def check_input_count(names: Sequence[str], count: int, optional_names: Sequence[str] = ()) -> None:
    """Raise `RequestError` unless `count` equals the number of required inputs in `names`.

    `optional_names` appear only in the message.
    """
    if count == len(names):
        return
    if optional_names and count > len(names):
        expected = f"{len(names)} to {len(names) + len(optional_names)} inputs"
    elif optional_names:
        expected = f"{len(names)} or more inputs"
    else:
        expected = "1 input" if len(names) == 1 else f"{len(names)} inputs"
    all_names = [*names, *optional_names]
    name_list = f" ({', '.join(all_names)})" if all_names else ""
    raise RequestError("input_count", f"takes {expected}{name_list}, but got {count}")


OPS: dict[str, Op] = {}


@overload
def op[F: OpFunction](function: F, /) -> F: ...
@overload
def op[F: OpFunction](*, accepts_device: bool) -> Callable[[F], F]: ...
def op[F: OpFunction](
    function: F | None = None, /, *, accepts_device: bool = False
) -> F | Callable[[F], F]:
    """Register `function` under its own name. Use as `@op` or `@op(accepts_device=True)`."""

    def register_op(function: F) -> F:
        OPS[function.__name__] = Op(function, accepts_device)
        return function

    return register_op(function) if function else register_op


def lookup_op(name: str) -> Op:
    """Return the op called `name`, or raise `NotFoundError`."""
    if name not in OPS:
        raise NotFoundError("unknown_op", format_unknown_name("op", name, sorted(OPS)))
    return OPS[name]
