"""Core's portable JSON codecs, against the standard library and the service's fast codecs."""

import json
import math
import subprocess
import sys

import numpy as np
import orjson
import pytest

from opserve_core.dtypes import DType
from opserve_core.protocol.json_encoder import RawJson, encode_json
from opserve_core.protocol.json_parser import parse_json
from opserve_core.protocol.json_values import encode_array, parse_array, to_json_value
from opserve_service.http.json_arrays import (
    UnparsedArray,
    parse_tensor_json,
    serialize_array_chunks,
)

IMPORT_PROTOCOL_SCRIPT = """
import importlib, pkgutil, sys
import opserve_core.protocol as protocol
for module in pkgutil.iter_modules(protocol.__path__):
    importlib.import_module(f"{protocol.__name__}.{module.name}")
print(*sys.modules)
"""


def make_random_bits_array(dtype):
    """Return several chunks of random bit patterns, which include NaNs and subnormals."""
    byte_limit = 2 if dtype is DType.BOOL else 256
    rng = np.random.default_rng(0)
    return rng.integers(0, byte_limit, 40_000 * dtype.itemsize, np.uint8).view(dtype.numpy)


def test_the_protocol_imports_no_server_dependency():
    modules = subprocess.check_output([sys.executable, "-c", IMPORT_PROTOCOL_SCRIPT], text=True)
    assert "opserve_core.protocol.operands" in modules.split()
    assert not {"orjson", "simdjson", "opserve_service", "opserve_kernels"} & {*modules.split()}


@pytest.mark.parametrize("dtype", DType)
def test_both_array_codecs_round_trip_to_the_same_values(dtype):
    array = make_random_bits_array(dtype)
    portable_text = encode_array(array).text
    fast_text = b"".join(serialize_array_chunks(array))
    assert json.loads(portable_text) == json.loads(fast_text)
    unparsed = parse_tensor_json(portable_text)
    assert isinstance(unparsed, UnparsedArray)
    with np.errstate(invalid="ignore"):
        is_nan = array != array
        for data in (unparsed, parse_json(fast_text)):
            actual = parse_array(data, dtype)
            assert actual[~is_nan].tobytes() == array[~is_nan].tobytes()
            assert np.array_equal(actual != actual, is_nan)


def test_special_numbers_are_written_exactly_by_both_serializers():
    values = [parse_json(b"-0"), -0.0, 2**70, -(2**63) - 1, math.nan, math.inf, -math.inf]
    expected = b'[-0,-0.0,1180591620717411303424,-9223372036854775809,"NaN","Infinity","-Infinity"]'
    assert encode_json(to_json_value(values)) == expected
    assert orjson.dumps(to_json_value(values, wrap_raw=orjson.Fragment)) == expected


def test_raw_json_is_embedded_in_document_order():
    document = {"a": RawJson(b"[1, 2]"), "b": ["é", {"c": RawJson(b'"x"')}, RawJson(b"-0")]}
    assert encode_json(document).decode() == '{"a":[1, 2],"b":["é",{"c":"x"},-0]}'


@pytest.mark.parametrize("value", [{0, 1}, b"a", 1j, object(), {1: 2}, "\ud800"])
def test_a_value_without_a_json_form_is_rejected(value):
    with pytest.raises(TypeError):
        encode_json({"attrs": [value]})


def test_a_cyclic_document_is_rejected():
    document = []
    document.append(document)
    with pytest.raises(TypeError):
        encode_json(document)
