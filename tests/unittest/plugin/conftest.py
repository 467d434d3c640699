"""A fresh double of the host for each test, and an environment that the plugin may change."""

import os
from unittest import mock

import pytest

from tests import host_double

SETTINGS = ("KDA_PREFILL", "KDA_DECODE", "MLA_DECODE", "EXPERTS", "SELF_CHECK", "STRICT")


@pytest.fixture(autouse=True)
def host(request):
    """Parametrize it indirectly with a `Revision`. All three ops are selected, as on Hopper."""
    revision = getattr(request, "param", host_double.NEWER)
    with mock.patch.dict(os.environ), host_double.installed(revision):
        for name in ("TLLM_FMHA_LIBS", *(f"TRTLLM_KIMI_{setting}" for setting in SETTINGS)):
            os.environ.pop(name, None)
        os.environ.update({f"TRTLLM_KIMI_{op}": "on" for op in SETTINGS[:3]})
        yield
