"""A fresh double of the host for each test, and an environment that the plugin may change."""

import os
from unittest import mock

import pytest

from tests import host_double
from trtllm_kimi.hosts.settings import OPS, Settings, variable


@pytest.fixture(autouse=True)
def host(request):
    """Parametrize it indirectly with a `Revision`. Every op is selected, as on Hopper."""
    revision = getattr(request, "param", host_double.NEWER)
    with mock.patch.dict(os.environ), host_double.installed(revision):
        for name in ("TLLM_FMHA_LIBS", *map(variable, Settings.model_fields)):
            os.environ.pop(name, None)
        os.environ.update({variable(op): "on" for op in OPS})
        yield
