import importlib.metadata
import importlib.util

import pytest


@pytest.fixture(autouse=True)
def vllm_with_the_plugin():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    assert "trtllm_kimi" in plugins.names, (
        "install this package, so that vLLM finds its entry point"
    )


@pytest.fixture(params=["kimi-k3-tiny", "kimi-linear-tiny"])
def golden(request, shared_dir):
    return shared_dir / "golden" / request.param
