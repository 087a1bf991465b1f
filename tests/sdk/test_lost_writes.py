"""A write to a tensor or a Parameter either takes effect or raises."""

import contextvars
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve import nn

pytestmark = pytest.mark.usefixtures("mode")


@pytest.mark.parametrize("transform", [lambda function: function, opserve.jit])
@pytest.mark.parametrize(
    "statement",
    [
        "w[0][1] = 9",
        "w[0][1] += 1",
        "w.T[0] = 1",
        "w.reshape(-1)[0] = 1",
        "net.w[0][:] = 0",
        "w[0][start:] = 0",
        "(+w)[0][1] = 9",
    ],
)
def test_chained_assignment_raises(transform, statement):
    namespace = {"w": nn.Parameter(np.zeros((2, 2))), "start": 1}
    namespace["net"] = types.SimpleNamespace(w=namespace["w"])
    exec(f"def assign():\n    {statement}", namespace)
    with pytest.raises(opserve.RequestError, match="temporary copy"):
        transform(namespace["assign"])()


@pytest.mark.parametrize("transform", [lambda function: function, opserve.jit])
def test_assignment_to_a_referenced_tensor_succeeds(transform):
    def assign(x):
        row, items, holder, captured = x[0], [x[0]], types.SimpleNamespace(row=x[0]), x[0]

        def assign_captured():
            captured[0] = 4

        row[0] = 1
        row[1:] += 1
        items[0][0] = 2
        holder.row[0] = 3
        holder.row.__setitem__(1, 3)
        assign_captured()
        x[1] += 5
        return opserve.concat([row, items[0], holder.row, captured, x[0], x[1]])

    result = transform(assign)(opserve.zeros((2, 2)))
    assert result.tolist() == [1, 1, 2, 0, 3, 3, 4, 0, 0, 0, 5, 5]


def run_in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        futures = [pool.submit(contextvars.copy_context().run, f) for f in functions]
        return [future.result() for future in futures]


class Counter(nn.Cell):
    def __init__(self):
        self.count = nn.Parameter(np.zeros(2))

    def construct(self, x):
        self.count += 1
        return x


def test_concurrent_updates_are_serialized():
    counter, other = Counter(), nn.Parameter(np.zeros(2))
    count = counter.count
    updates = [
        opserve.jit(lambda: (count.assign(count + 1), other.assign(other + 1))),
        opserve.jit(lambda: (other.assign(other + 1), count.assign(count + 1))),
        lambda: counter(np.ones(1)),
        lambda: opserve.grad(counter)(1.0),
        lambda: count.__iadd__(1),
    ]
    run_in_threads(*(lambda update=update: [update() for _ in range(10)] for update in updates))
    assert (count.tolist(), other.tolist()) == ([50, 50], [20, 20])


def test_concurrent_element_assignments_are_serialized():
    weight = nn.Parameter(np.zeros((3, 8)))

    def fill_row(row):
        for column in range(8):
            weight[row, column] = 1

    run_in_threads(*(lambda row=row: fill_row(row) for row in range(3)))
    assert weight.sum().item() == 24


def test_concurrent_augmented_element_assignments_are_serialized():
    weight = nn.Parameter(np.zeros(5))

    def increment(index):
        for _ in range(10):
            weight[index] += 1
            weight[len(weight) - 1 :] -= np.ones(1)

    run_in_threads(*(lambda index=index: increment(index) for index in range(4)))
    assert weight.tolist() == [10, 10, 10, 10, -40]


def test_augmented_assignment_applies_to_the_latest_value():
    weight = nn.Parameter(np.ones(2))

    def compute_factor():
        run_in_threads(lambda: weight.assign(weight + 5))
        return 2

    weight[0] *= compute_factor()
    assert weight.tolist() == [12, 6]


@pytest.mark.parametrize(
    "prepare_update",
    [
        lambda w: (..., w * 2 + 1),
        lambda w: (..., opserve.jit(lambda: w + 1)()),
        lambda w: (0, w[0] + 1),
    ],
)
@pytest.mark.parametrize("assign", ["assign", "setitem"])
def test_stale_update_raises(prepare_update, assign):
    weight = nn.Parameter(np.zeros(2))
    key, value = prepare_update(weight)
    run_in_threads(lambda: weight.assign(weight + 5))
    with pytest.raises(opserve.RequestError, match="another thread"):
        if assign == "assign":
            weight.assign(opserve.broadcast_to(value, (2,)))
        else:
            weight[key] = value
    assert weight.tolist() == [5, 5]


def test_assignment_that_loses_no_update_succeeds():
    weight = nn.Parameter(np.ones(1))
    snapshot, momentum = opserve.asarray(weight, copy=True), weight * 2
    run_in_threads(lambda: weight.assign(weight + 5))
    assert weight.assign(weight - momentum).item() == 4
    assert weight.assign(snapshot).item() == 1
    doubled = weight * 2
    weight += 1
    assert weight.assign(doubled).item() == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_process_does_not_inherit_a_held_lock():
    weight, is_locked, is_forked = nn.Parameter(0.0), threading.Event(), threading.Event()

    def hold_lock():
        with weight.variable.lock:
            is_locked.set()
            is_forked.wait()

    threading.Thread(target=hold_lock).start()
    is_locked.wait()
    if (pid := os.fork()) == 0:
        os._exit(0 if weight.variable.lock.acquire(blocking=False) else 1)
    is_forked.set()
    assert os.waitpid(pid, 0)[1] == 0
