"""The environment in which a GPU worker imports CuPy, and the errors of that import."""

import os

import pytest

import opserve


@pytest.fixture
def get_startup_error(tmp_path, monkeypatch):
    """Return a function that starts a service whose `cupy` is `source`, and returns its error."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)

    def get_startup_error(source, **settings):
        (tmp_path / "cupy.py").write_text(source)
        with opserve.local(**settings) as client, pytest.raises(opserve.Error) as error:
            client.options(device="gpu").run("add", 1, 2)
        return str(error.value)

    return get_startup_error


# CuPy creates its cache directory on import.
CREATE_CACHE = """import os
os.makedirs(directory := os.environ["CUPY_CACHE_DIR"], exist_ok=True)
raise RuntimeError(f"directory={directory} in_memory={os.getenv('CUPY_CACHE_IN_MEMORY')}")"""


def test_the_cupy_cache_defaults_to_the_cache_directory(get_startup_error, tmp_path):
    message = get_startup_error(CREATE_CACHE, cache_dir=tmp_path / "cache")
    assert f"directory={tmp_path}/cache/cupy in_memory=None" in message


def test_an_unwritable_cache_directory_is_not_an_error(get_startup_error, tmp_path):
    (tmp_path / "file").touch()
    assert "in_memory=1" in get_startup_error(CREATE_CACHE, cache_dir=tmp_path / "file/cache")


def test_an_unusable_cupy_cache_dir_is_named(get_startup_error, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "file/cache"))
    message = get_startup_error(CREATE_CACHE)
    assert f"{tmp_path}/file/cache" in message
    assert "pip install" not in message


def test_a_missing_package_advises_installing_it(get_startup_error):
    assert "pip install" in get_startup_error("import cupy_missing_dependency")
