"""Ray starts only in network namespaces that lead nowhere."""

import importlib.util

import pytest


@pytest.fixture(autouse=True)
def _needs_ray():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")


@pytest.fixture
def host(new_host):
    return new_host()
