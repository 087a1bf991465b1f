"""vmap of every kind of call, against a loop over unbatched calls."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.ops.support.checks import assert_rejected
from tests.ops.support.comparison import SUM, assert_matches
from tests.ops.support.dtypes import F64, is_tensor
from tests.ops.support.finite_differences import filter_floating, get_floating_indices
from tests.ops.support.rows import make_op_params, require_nonempty, sample_choices
from tests.ops.support.samples import (
    MODES,
    DynamicShapeSample,
    Sample,
    Selector,
    make_random_sampler,
    sample_like,
)
from tests.ops.table import DIFFERENTIABLE, OPS

KINDS = ("forward", "grad", "value_and_grad", "jvp")


@dataclass(frozen=True)
class VmapLevel:
    """One vmap: `first_axis` is the first input's batch axis, and `other_axis` that of the rest."""

    size: int
    first_axis: int | None
    other_axis: int | None
    out_axes: int

    def get_input_axes(self, inputs):
        if len(inputs) == 1:
            return [self.other_axis if self.first_axis is None else self.first_axis]
        axes = [self.first_axis] + [self.other_axis] * (len(inputs) - 1)
        return [
            None if isinstance(x, int | float) else a for x, a in zip(inputs, axes, strict=True)
        ]

    def get_in_axes_argument(self, inputs):
        return (
            self.first_axis if self.first_axis == self.other_axis else self.get_input_axes(inputs)
        )


LAYOUTS = {
    "moved": [VmapLevel(2, 1, -1, -1)],
    "first-mapped": [VmapLevel(2, 0, None, 1)],
    "first-unmapped": [VmapLevel(2, None, 1, 0)],
    "crossed": [VmapLevel(2, -1, None, 1), VmapLevel(3, None, 0, -1)],
    "three-levels": [VmapLevel(2, 2, 0, 2), VmapLevel(1, 0, 0, 0), VmapLevel(3, 1, None, 1)],
}


def add_batch_axes(sample, levels):
    """Return `sample` with the batch axis of each of `levels` inserted into its shapes."""
    shapes = sample.inputs
    for level in reversed(levels):
        shapes = [
            shape if axis is None else insert_axis(shape, axis, level.size)
            for shape, axis in zip(shapes, level.get_input_axes(shapes), strict=True)
        ]
    return Sample(*shapes, **sample.attrs)


def insert_axis(shape, axis, size):
    if isinstance(shape, Selector):
        return replace(shape, shape=insert_axis(shape.shape, axis, size))
    axis %= len(shape) + 1
    return (*shape[:axis], size, *shape[axis:])


def select_batch_element(values, axes, index):
    pairs = zip(values, axes, strict=True)
    return [x if axis is None else np.asarray(x.take(index, axis)) for x, axis in pairs]


def run_batch_loop(call, levels, inputs, sens, tangents):
    """Return the results of vmap over `levels`, computed with one `call` per batch element."""
    if not levels:
        return call(inputs, sens, tangents)
    level, *inner_levels = levels
    axes = level.get_input_axes(inputs)
    tangent_axes = [axes[input_index] for input_index in get_floating_indices(inputs)]
    results = [
        run_batch_loop(
            call,
            inner_levels,
            select_batch_element(inputs, axes, index),
            sens and select_batch_element(sens, [0] * len(sens), index),
            tangents and select_batch_element(tangents, tangent_axes, index),
        )
        for index in range(level.size)
    ]
    return tuple(np.stack(column, level.out_axes) for column in zip(*results, strict=True))


def check_against_loop(client, rng, op, sample, kind, levels):
    sampler, dtype = make_random_sampler(rng), F64 if F64 in op.dtypes else op.dtypes[0]
    inputs = op.make_inputs(add_batch_axes(sample, levels), sampler, dtype)
    sens = tangents = None
    if kind == "jvp":
        tangents = sample_like(sampler, filter_floating(inputs))
    elif kind != "forward":
        outputs = op.compute_expected(op.make_inputs(sample, sampler, dtype), sample.attrs)
        batch_shape = tuple(level.size for level in levels)
        sens = [sampler(batch_shape + y.shape, y.dtype) for y in filter_floating(outputs)]

    def call(inputs, sens, tangents, target_client=client):
        return target_client.call(
            op.name, inputs, sample.attrs, kind=kind, sens=sens, tangents=tangents
        ).outputs

    vmap_client = client
    for level in levels:
        vmap_client = vmap_client.vmap(level.get_in_axes_argument(inputs), level.out_axes)
    expected = run_batch_loop(call, levels, inputs, sens, tangents)
    assert_matches(call(inputs, sens, tangents, target_client=vmap_client), expected, SUM)


def filter_mappable(samples):
    return [
        sample for sample in samples if sample.inputs and not isinstance(sample, DynamicShapeSample)
    ]


def get_dynamic_shape_samples(op):
    return [sample for sample in op.samples if isinstance(sample, DynamicShapeSample)][:1]


MAPPABLE_OPS = [op for op in OPS if filter_mappable(op.samples[:1])]


def sample_configurations(op):
    kinds = sample_choices(op, KINDS, 2) if op in DIFFERENTIABLE else KINDS[:1]
    names = list(LAYOUTS)
    return [
        (kind, name)
        for i, kind in enumerate(kinds)
        for name in sample_choices(op, names[i:] + names[:i])
    ]


@pytest.mark.parametrize(
    ("op", "configuration"), make_op_params(MAPPABLE_OPS, sample_configurations)
)
def test_vmap_matches_loop_for_any_axes_and_nesting_depth(client, rng, op, configuration):
    # Alternating the modes runs each kind and each layout in both, with half the compilations.
    kind, layout = configuration
    mode = MODES[(KINDS.index(kind) + list(LAYOUTS).index(layout)) % len(MODES)]
    check_against_loop(client.options(mode=mode), rng, op, op.samples[0], kind, LAYOUTS[layout])


@pytest.mark.parametrize(
    ("op", "sample"),
    make_op_params(OPS, lambda op: sample_choices(op, filter_mappable(op.samples[1:]))),
)
def test_attrs_apply_to_each_batch_element(client, rng, op, sample):
    kind = "value_and_grad" if op.has_derivatives(sample) else "forward"
    check_against_loop(client, rng, op, sample, kind, [VmapLevel(2, 0, 0, 0)])


@pytest.mark.parametrize("op", MAPPABLE_OPS, ids=str)
def test_empty_batch_returns_empty_outputs_in_every_dtype(client, rng, op):
    sample = op.samples[0]
    for dtype_index, dtype in enumerate(require_nonempty(op.dtypes)):
        unbatched_inputs = op.make_inputs(sample, make_random_sampler(rng), dtype)
        empty_inputs = [
            np.empty((0, *x.shape), x.dtype) if is_tensor(x) else x for x in unbatched_inputs
        ]
        expected = tuple(
            np.empty((0, *y.shape), y.dtype)
            for y in op.compute_expected(unbatched_inputs, sample.attrs)
        )
        vmap_client = client.options(mode=MODES[dtype_index % len(MODES)]).vmap()
        assert_matches(vmap_client.run(op.name, *empty_inputs, **sample.attrs), expected)


@pytest.mark.parametrize(("op", "sample"), make_op_params(OPS, get_dynamic_shape_samples))
def test_data_dependent_shape_is_rejected(mode_client, rng, op, sample):
    inputs = op.make_inputs(
        add_batch_axes(sample, [VmapLevel(2, 0, 0, 0)]), make_random_sampler(rng), F64
    )
    with assert_rejected(op.name, "depends on the values"):
        mode_client.vmap().run(op.name, *inputs, **sample.attrs)


def test_unmapped_input_has_per_element_gradient_with_default_sens(mode_client):
    a, b = np.array([[0.0, 5], [5, 5], [0, 0]]), np.array(2.0)
    gradient = mode_client.vmap([0, None]).grad("minimum", a, b, wrt=1)
    assert_matches(gradient, np.array([1.0, 2, 0]))
