"""Applies a request's derivative and vmap levels to a function."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opserve_core.errors import RequestError, format_value
from opserve_core.ir.function import GraphBuilder
from opserve_core.ir.node import Node
from opserve_core.primitives.annotations import Alias
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.elementwise import convert
from opserve_core.primitives.promotion import as_tensor
from opserve_core.transforms.autodiff import jvp, vjp
from opserve_core.transforms.batching import VmapObserver, vmap


class Kind(enum.StrEnum):
    """Whether a call returns the outputs, a derivative, or both."""

    FORWARD = "forward"
    GRAD = "grad"
    VALUE_AND_GRAD = "value_and_grad"
    JVP = "jvp"


@dataclass(frozen=True)
class VmapLevel:
    """The batch axes of one vmap, for all inputs and outputs or for each."""

    in_axes: int | tuple[int | None, ...] = 0
    out_axes: int | tuple[int, ...] = 0


@dataclass(frozen=True)
class Call:
    """A call of `function` on `inputs`, differentiated by `kind` and mapped by `vmap_levels`.

    `wrt` has the indices of the inputs to differentiate with respect to. `seeds` are the tangents
    for jvp and otherwise the cotangents; None means ones. The last `aux_count` outputs are not
    differentiated. The first of `vmap_levels` is the outermost, and each is reported to
    `vmap_observer`.
    """

    function: GraphBuilder
    inputs: Sequence[Node]
    kind: Kind = Kind.FORWARD
    wrt: Sequence[int] | None = None
    seeds: Sequence[Node] | None = None
    vmap_levels: Sequence[VmapLevel] = ()
    aux_count: int = 0
    vmap_observer: VmapObserver | None = None

    def build_outputs(self) -> list[Node]:
        """Validate the call, and return its output nodes."""
        if self.kind is Kind.JVP:
            _check_count("tangents", self.seeds or (), self._get_wrt_indices(), "each input in wrt")
        return self._apply_vmap() if self.vmap_levels else self._differentiate()

    def _get_wrt_indices(self) -> Sequence[int]:
        """Return `wrt`, validated. It defaults to the floating inputs, preferring non-weak ones."""
        if self.wrt is None:
            float_indices = [index for index, x in enumerate(self.inputs) if x.dtype.is_float]
            if not float_indices:
                dtypes = ", ".join(x.dtype for x in self.inputs)
                raise RequestError(
                    "not_differentiable",
                    f"{self.kind} needs a floating input, but the inputs' dtypes are [{dtypes}]",
                )
            non_weak = [index for index in float_indices if not self.inputs[index].type.weak]
            return non_weak or float_indices
        if not self.wrt or len(set(self.wrt)) != len(self.wrt):
            raise RequestError(
                "invalid_wrt",
                f"wrt must name one or more inputs, once each: {format_value(self.wrt)}",
            )
        for index in self.wrt:
            if not 0 <= index < len(self.inputs):
                raise RequestError(
                    "invalid_wrt",
                    f"wrt names input {format_value(index)}, "
                    f"but the inputs are 0 to {len(self.inputs) - 1}",
                )
            if not (dtype := self.inputs[index].dtype).is_float:
                raise RequestError(
                    "not_differentiable",
                    f"wrt names input {index}, which is {dtype} and has no derivative",
                )
        return self.wrt

    def _apply_vmap(self) -> list[Node]:
        """Apply the outermost vmap level. A tangent is mapped like its input, a cotangent on 0."""
        level, input_count, seeds = self.vmap_levels[0], len(self.inputs), self.seeds or ()
        if isinstance(level.in_axes, int):
            axes = [None if x.type.weak else level.in_axes for x in self.inputs]
        else:
            _check_count("vmap: in_axes", level.in_axes, self.inputs, "each input")
            axes = list(level.in_axes)
        if self.kind is Kind.JVP:
            axes += [axes[index] for index in self._get_wrt_indices()]
        else:
            axes += [0] * len(seeds)
        names = [f"inputs[{index}]" for index in range(input_count)]
        names += [f"{self._seed_name}[{index}]" for index in range(len(seeds))]

        def build_example(examples: Sequence[Node]) -> list[Node]:
            return replace(
                self,
                inputs=examples[:input_count],
                seeds=self.seeds and examples[input_count:],
                vmap_levels=self.vmap_levels[1:],
            ).build_outputs()

        operands = [*self.inputs, *seeds]
        return vmap(build_example, operands, names, axes, level.out_axes, self.vmap_observer)

    def _differentiate(self) -> list[Node]:
        """Call `function`, and return the outputs and derivatives that `kind` selects."""
        if self.kind is Kind.FORWARD:
            return list(self.function(self.inputs))
        # Aliases distinguish two inputs that are the same node, and an input from its other uses.
        inputs, wrt_indices = list(self.inputs), self._get_wrt_indices()
        for index in wrt_indices:
            inputs[index] = Alias(inputs[index].type.weak)(inputs[index])
        wrt_inputs = [inputs[index] for index in wrt_indices]
        outputs = list(self.function(inputs))
        primary_outputs = outputs[: len(outputs) - self.aux_count]
        float_outputs = [as_tensor(y) for y in primary_outputs if y.dtype.is_float]
        if not float_outputs:
            dtypes = ", ".join(y.dtype for y in primary_outputs)
            raise RequestError(
                "not_differentiable",
                f"{self.kind} needs a floating output, but the outputs' dtypes are [{dtypes}]",
            )
        if self.kind is Kind.JVP:
            tangents = dict(zip(wrt_inputs, self._prepare_seeds(wrt_inputs), strict=True))
            return outputs + jvp(float_outputs, tangents)
        gradients = vjp(float_outputs, wrt_inputs, self._prepare_seeds(float_outputs))
        return gradients if self.kind is Kind.GRAD else outputs + gradients

    @property
    def _seed_name(self) -> str:
        """The request field that holds `seeds`."""
        return "tangents" if self.kind is Kind.JVP else "sens"

    def _prepare_seeds(self, primals: Sequence[Node]) -> list[Node]:
        """Return one seed for each of `primals`, checked for shape and converted to its dtype."""
        if self.seeds is None:
            return [full_like(primal, 1) for primal in primals]
        role = "input" if self.kind is Kind.JVP else "output"
        _check_count(self._seed_name, self.seeds, primals, f"each floating {role}")
        pairs = list(zip(self.seeds, primals, strict=True))
        for index, (seed, primal) in enumerate(pairs):
            if seed.shape != primal.shape:
                raise RequestError(
                    "shape_mismatch",
                    f"{self._seed_name}[{index}] has shape {seed.shape}, "
                    f"but its {role} has shape {primal.shape}",
                )
        return [convert(seed, primal.dtype) for seed, primal in pairs]


def _check_count(
    field_name: str, entries: Sequence[object], targets: Sequence[object], description: str
) -> None:
    """Raise `RequestError` unless there is one of `entries` for each of `targets`."""
    if len(entries) != len(targets):
        raise RequestError(
            "input_count",
            f"{field_name} needs one entry for {description}, {len(targets)} in all, "
            f"but has {len(entries)}",
        )
