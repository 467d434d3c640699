"""A small checkpoint of random weights, which needs no test data."""

import shutil

import pytest

from trtllm_kimi.model.random_checkpoint import SMALL, write_random_checkpoint


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_random_checkpoint(folder, **SMALL)
    return folder


@pytest.fixture
def model_copy(model_dir, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(model_dir, tmp_path / "model")
