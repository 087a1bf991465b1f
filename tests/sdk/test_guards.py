"""A jitted function never uses stale Python state, and retraces only for state that it read."""

import argparse
import collections
import configparser
import copy
import dataclasses
import datetime
import functools
import gc
import itertools
import logging
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve import grad, jit, nn, vmap
from opserve._guards.interpreter import FrameInterpreter

X = np.ones(1)
PRELUDE = """
class Plain:
    k = 1
    def get_k(self): return self.k
    def __call__(self): return self.k
    @property
    def alias(self): return self.k
    @property
    def same(self): return self
    @classmethod
    def get_class_k(cls): return cls.k
class Derived(Plain):
    def get_k(self): return super().get_k()
class Dynamic:
    def __getattr__(self, name): return table[name]
@dataclasses.dataclass(slots=True)
class Slots:
    k: int = 1
class Net(nn.Cell):
    k = 1
    def construct(self, x): return x * self.k
class AttributeDict(dict):
    __getattr__ = dict.__getitem__
@functools.cache
def get_singleton(): return Plain()
def match_k(value):
    match value:
        case Slots(k): return k
def make_closure(k=1):
    def get_k(): return (lambda: k)()
    def set_k(value):
        nonlocal k
        k = value
    def increment():
        nonlocal k
        k += 1
    return get_k, set_k, increment
def get_default(value=1, *, items=[1]): return value * items[0]
def get_first(*args): return args[0][0]
def append_to(items): items.append(1)
def import_k():
    from config import k
    return k
def iter_k(): yield k
@functools.lru_cache
def get_config(name): return {"k": 1}
class Memoized:
    @functools.cache
    def get_table(self): return {"k": 1}
    @classmethod
    @functools.cache
    def get_default(cls): return Plain()
@functools.singledispatch
def dispatch(value): return 0
def match_nested(value):
    match value:
        case Slots(Slots(k=k)): return k
def sum_rows(rows, weights):
    total = 0
    for row in rows: total += row[0] * weights["k"]
    return total
class Meta(type): k = 1
class Registered(metaclass=Meta): pass
def get_options(): return arguments
arguments, parser, memoized = argparse.Namespace(k=1), configparser.ConfigParser(), Memoized()
parser["train"] = {"k": "1"}
outer, polynomial, event = Slots(Slots()), np.poly1d([1]), threading.Event()
k, table, items, array = 1, {"k": 1, "other": 1}, [1, 1], np.ones((2, 2))
plain, derived, slots, net, dynamic = Plain(), Derived(), Slots(), Net(), Dynamic()
nested = types.SimpleNamespace(a=[{"b": plain}])
tensor, counts = opserve.asarray(1.0), collections.Counter()
record, options = collections.namedtuple("Record", "k")(1), AttributeDict(k=1)
append = items.append
get_k, set_k, increment = make_closure()
method, partial = plain.get_k, functools.partial(Plain.get_k, plain)
inner = jit(lambda x: x * plain.k * sum(items) / 2 * k)
gradient = grad(lambda x: (x * get_k()).sum())
dispatch.register(int, lambda value, items=[1]: items[0])
exec("k = 1\\ndef get_k(): return k", vars(config))
"""


@pytest.fixture
def run(client, monkeypatch):
    """Return a function that runs code in a new module, and returns that module's globals."""
    config = types.ModuleType("config")
    monkeypatch.setitem(sys.modules, "config", config)
    monkeypatch.setenv("SCALE", "1")
    namespace = {**globals(), "config": config}
    namespace |= {"argparse": argparse, "configparser": configparser}
    modules = collections, copy, dataclasses, datetime, functools, itertools, logging, os, random
    namespace |= {module.__name__: module for module in (*modules, operator, time)}
    namespace |= {"nn": nn, "grad": grad, "vmap": vmap, "traces": []}

    def run_code(code):
        exec(code, namespace)
        return namespace

    with client:
        run_code(PRELUDE)
        yield run_code


def define_function(run, body):
    """Return a jitted function of `x` with the statements in `body`, and its list of traces."""
    namespace = run(f"def function(x):\n global k; traces.append(1); {body}")
    return jit(namespace["function"]), namespace["traces"]


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("k", "k = 3"),
        ("globals()['k']", "k = 3"),
        ("next(iter_k())", "k = 3"),
        ("[k for _ in items][0]", "k = 3"),
        ("config.k", "config.k = 3"),
        ("config.get_k()", "config.k = 3"),
        ("import_k()", "config.k = 3"),
        ("int(os.environ['SCALE'])", "os.environ['SCALE'] = '3'"),
        ("int(os.environ.get('SCALE', 0))", "os.environ['SCALE'] = '3'"),
        ("int(os.getenv('SCALE'))", "os.environ['SCALE'] = '3'"),
        ("table['k']", "table['k'] = 3"),
        ("table.get('new', 1)", "table['new'] = 3"),
        ("max(table.values())", "table['k'] = 3"),
        ("dict(**table)['k']", "table['k'] = 3"),
        ("items[-1]", "items.append(3)"),
        ("len(items) - 1", "items += [0, 0]"),
        ("get_first(items)", "items[0] = 3"),
        ("get_k()", "set_k(3)"),
        ("get_default()", "get_default.__defaults__ = (3,)"),
        ("get_default()", "get_default.__kwdefaults__['items'][0] = 3"),
        ("get_default()", "get_default = lambda: 3"),
        ("plain.k", "plain.k = 3"),
        ("plain.k", "Plain.k = 3"),
        ("Plain().k", "Plain.k = 3"),
        ("plain.get_class_k()", "Plain.k = 3"),
        ("plain.get_k()", "Plain.get_k = lambda self: 3"),
        ("plain.alias", "plain.k = 3"),
        ("plain.same.k", "plain.k = 3"),
        ("(plain or None).k", "plain.k = 3"),
        ("plain()", "plain.k = 3"),
        ("getattr(plain, 'new', 1)", "plain.new = 3"),
        ("vars(plain).get('k', 1)", "plain.k = 3"),
        ("copy.copy(plain).k", "plain.k = 3"),
        ("derived.get_k()", "derived.k = 3"),
        ("dynamic.k", "table['k'] = 3"),
        ("record.k", "record = record._replace(k=3)"),
        ("options.k", "options['k'] = 3"),
        ("get_singleton().k", "get_singleton().k = 3"),
        ("match_k(slots)", "slots.k = 3"),
        ("max(map(operator.attrgetter('k'), [plain]))", "plain.k = 3"),
        ("int('{0.k}'.format(slots))", "slots.k = 3"),
        ("method()", "plain.k = 3"),
        ("partial()", "plain.k = 3"),
        ("slots.k", "slots.k = 3"),
        ("dataclasses.asdict(slots)['k']", "slots.k = 3"),
        ("nested.a[0]['b'].k", "plain.k = 3"),
        ("[a['b'].k for a in nested.a][0]", "plain.k = 3"),
        ("array.mean()", "array[:] = 3"),
        ("array[0][1]", "array[0, 1] = 3"),
        ("array.T[1, :1]", "array[0, 1] = 3"),
        ("tensor", "tensor = tensor + 2"),
        ("tensor", "tensor += 2"),
        ("net(x)", "net.k = 3"),
        ("net(x)", "Net.construct = lambda self, x: 3"),
        ("1 + 2 * len(net.parameters())", "net.weight = nn.Parameter(X)"),
        ("inner(x)", "plain.k = 3"),
        ("inner(x)", "items[0] = 5"),
        ("vmap(inner)(x)", "k = 3"),
        ("gradient(x)", "set_k(3)"),
        ("get_config('a')['k']", "get_config('a')['k'] = 3"),
        ("get_config(name='a')['k']", "get_config(name='a')['k'] = 3"),
        ("memoized.get_table()['k']", "memoized.get_table()['k'] = 3"),
        ("Memoized.get_default().k", "Memoized.get_default().k = 3"),
        ("1 + 2 * ('extra' in arguments)", "arguments.extra = 1"),
        ("vars(get_options())['k']", "arguments.k = 3"),
        ("1 + 2 * hasattr(plain, 'EXTRA'.lower())", "plain.extra = 1"),
        ("parser.getint('train', 'k')", "parser['train']['k'] = '3'"),
        ("sum_rows([items], table)", "items[0] = 3"),
        ("sum_rows([items], table)", "table['k'] = 3"),
        ("Registered.k", "Meta.k = 3"),
        ("polynomial(1)", "polynomial[0] = 3"),
        ("1 + 2 * event.is_set()", "event.set()"),
        ("dataclasses.asdict(outer)['k']['k']", "outer.k.k = 3"),
        ("functools.reduce(getattr, ['k', 'k'], outer)", "outer.k.k = 3"),
        ("object.__getattribute__(slots, 'k')", "slots.k = 3"),
        ("match_nested(outer)", "outer.k.k = 3"),
        ("dispatch(0)", "dispatch.register(int, lambda value: 3)"),
    ],
)
def test_a_change_of_state_that_was_read_causes_one_retrace(run, expression, change):
    run("inner(X)")
    function, traces = define_function(run, f"return x * ({expression})")
    assert [function(X).item() for _ in range(2)] == [1, 1]
    run(change)
    assert [function(X).item() for _ in range(2)] == [3, 3]
    assert len(traces) == 2


@pytest.mark.parametrize(
    "body",
    [
        "k += 1; return x * k",
        "t = plain.k + 1; plain.k = t; return x * t",
        "table['k'] += 1; return x * table['k']",
        "table['k'] += 1; return x * max(table.values())",
        "Plain.k += 1; return x * plain.k",
        "plain.k += 1; return inner(x)",
        "config.k += 1; return x * config.get_k()",
        "increment(); return x * get_k()",
        "plain.k = -plain.k; return x * plain.k",
        "items.append(1); return x * len(items)",
        "items.append(len(traces)); return x * items[-1]",
        "append(1); return x * len(items)",
        "array[0] += 1; return x * array.sum()",
        "return x * stack.pop()",
        "return x * next(iterator)",
        "return x * generator.random()",
        "return x * legacy.rand()",
        "return x * np.random.rand()",
        "return x * random.random()",
    ],
)
def test_state_that_the_function_updates_and_uses_is_never_stale(run, body):
    results = []
    for is_jitted in (False, True):
        run(PRELUDE + "stack, iterator = [1, 2, 3, 4], itertools.count(); traces.clear()")
        run("generator, legacy = np.random.default_rng(0), np.random.RandomState(0)")
        run("np.random.seed(0); random.seed(0); inner(X)")
        function = define_function(run, body)[0]
        results.append(
            [(function if is_jitted else function.__wrapped__)(X).item() for _ in "abcd"]
        )
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "expression",
    ["time.time()", "datetime.datetime.now()", "np.random.default_rng().random()", "os.urandom(1)"],
)
def test_a_function_that_reads_a_clock_or_entropy_is_traced_at_each_call(run, expression):
    function, traces = define_function(run, f"return x, {expression}")
    function(X), function(X)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "statement",
    [
        "k += 1",
        "k = k + 1",
        "plain.k += 1",
        "type(plain).k += 1",
        "slots.k += x.shape[0]",
        "table['other'] += 1",
        "counts['calls'] += 1",
        "items[0] += 1",
        "increment()",
        "k += 1; print(k, f'trace {k}')",
        "append_to(items)",
        "plain.last = x",
        "plain.k = x + 1; plain.k.sum()",
        "print(x, file=sys.stderr); logging.getLogger('test').warning('traced')",
        "local = [1]; local.append(local.pop()); next(iter(local))",
        "np.random.default_rng(0).random()",
    ],
)
def test_side_effects_and_unrelated_changes_cause_no_retrace(run, statement):
    function, traces = define_function(run, f"{statement}; return x * table['k'] * net.k")
    for _ in range(3):
        assert function(X).item() == 1
        run("table['new'] = net.other = unrelated = object()")
    assert len(traces) == 1


def test_state_that_a_worker_thread_reads_is_never_stale(run):
    body = "return x * ThreadPoolExecutor(1).submit(plain.get_k).result()"
    function = define_function(run, body)[0]
    assert function(X).item() == 1
    run("plain.k = 3")
    assert function(X).item() == 3


def test_a_loop_over_local_variables_is_not_interpreted(client, monkeypatch):
    instructions, execute = [], FrameInterpreter.execute
    monkeypatch.setattr(
        FrameInterpreter, "execute", lambda self, x: (instructions.append(x), execute(self, x))
    )

    def scale(x):
        total = 0
        for index in range(10_000):
            total += index % 2
        return x * total

    with client:
        assert jit(scale)(X).item() == 5000
    assert len(instructions) < 100


def test_each_of_several_states_is_traced_once(run):
    function, traces = define_function(run, "return net(x)")
    for k in (1, 2, 3) * 3:
        run(f"net.k = {k}")
        assert function(X).item() == k
    assert len(traces) == 3


def test_a_static_argument_that_mutates_causes_a_retrace(run):
    plain, function = run("")["plain"], jit(lambda x, config: x * config.k, static_argnums=1)
    for plain.k in (1, 2):
        assert function(X, plain).item() == plain.k


def test_a_method_of_a_class_with_slots_reads_its_own_instance(client):
    @dataclasses.dataclass(slots=True)
    class Scale:
        k: int

        @jit
        def __call__(self, x):
            return x * self.k * factor

    first, second = Scale(1), Scale(2)
    function = jit(lambda x: first(x) + second(x))
    with client:
        for factor, first.k in [(1, 1), (1, 3), (2, 3)]:
            assert [first(X).item(), second(X).item()] == [first.k * factor, 2 * factor]
            assert function(X).item() == (first.k + 2) * factor


def test_a_class_attribute_of_a_dataclass_argument_is_guarded(client):
    batch_type = dataclasses.make_dataclass("Batch", ["x"])
    function = jit(lambda batch: batch.x * batch.k)
    with client:
        for batch_type.k in (1, 2):
            assert function(batch_type(X)).item() == batch_type.k


def test_guards_do_not_keep_an_instance_with_a_reference_cycle_alive(client):
    class Model:
        @jit
        def apply(self, x):
            return self.callbacks[0](x) * len(self.callbacks)

        def scale(self, x):
            return x * 2

    model = Model()
    model.callbacks, reference = [model.scale], weakref.ref(model)
    with client:
        assert model.apply(X).item() == 2
    del model
    gc.collect()
    assert reference() is None


def test_a_named_tensor_is_read_at_each_call(run, client):
    function, traces = define_function(run, "return x * opserve.asarray(opserve.Ref('scale'))")
    outer = jit(lambda x: function(x))
    fetch = jit(lambda x: x * opserve.asarray(opserve.Ref("scale")).sum().item())
    for value in ([1.0], [2.0], [3.0, 4.0]):
        client.put_tensor("scale", np.array(value))
        assert function(X).tolist() == outer(X).tolist() == value
        assert fetch(X).item() == sum(value)
    client.delete_tensor("scale")
    assert len(traces) == 2


def test_a_captured_array_is_uploaded_again_if_the_service_has_lost_it(client):
    table = np.ones(1 << 13)
    function = jit(lambda x: (x * table).sum())
    with client:
        old_names = set(client.state.leases._leased_names)
        assert function(X).item() == table.size
        client.state.leases._send_update([], [*client.state.leases._leased_names - old_names])
        assert function(X).item() == table.size


def test_threads_that_trace_at_once_get_their_own_guards(client):
    barrier = threading.Barrier(2, timeout=30)

    def run_calls(config):
        function = jit(lambda x: (barrier.wait(), x * config.k)[1])
        return [function(X).item() for config.k in (1, 2)]

    with client, ThreadPoolExecutor(2) as pool:
        configs = [types.SimpleNamespace(), types.SimpleNamespace()]
        assert list(pool.map(run_calls, configs)) == [[1, 2], [1, 2]]


def test_a_call_from_a_debugger_callback_is_not_stale(run):
    function, results = define_function(run, "return x * k")[0], []
    previous_tracer = sys.gettrace()
    sys.settrace(lambda *_: results.append(function(X).item()))
    try:
        (lambda: None)()
    finally:
        sys.settrace(previous_tracer)
    run("k = 3")
    assert [*results, function(X).item()] == [1, 3]
