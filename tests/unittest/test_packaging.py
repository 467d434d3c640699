"""The package's requirements beside TensorRT-LLM's, and the examples."""

import runpy
import sys
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # It comes with pytest.

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# The oldest and newest releases that TensorRT-LLM 1.4.0rc1's metadata allows, for the packages
# that it constrains and we might name. 999 stands for no upper bound.
HOST_ALLOWS = {
    "torch": ("2.14.0a0", "2.14.0"),
    "triton": ("3.8.0",),
    "numpy": ("2.0.0", "2.3.999"),
    "pydantic": ("2.9.1", "999"),
    "safetensors": ("0.8.0", "999"),
    "cuda-bindings": ("13", "999"),
    "packaging": ("24.2", "999"),
    "setuptools": ("79.0.1",),
    "transformers": ("5.5.4",),
    "fla-core": ("0.5.2",),
    "flashinfer-python": ("0.6.18",),
    "nvidia-cudnn-frontend": ("1.27.0",),
    "tensorrt-llm": ("1.4.0rc1",),
}


def conflicts(requirements):
    return {
        requirement.name
        for requirement in map(Requirement, requirements)
        for version in HOST_ALLOWS.get(requirement.name, ())
        if not requirement.specifier.contains(version, prereleases=True)
    }


@pytest.mark.parametrize("extra", ["tensorrt-llm", "dev", "bench"])
def test_installing_beside_tensorrt_llm_moves_none_of_its_packages(extra):
    assert conflicts(PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]) == set()


def test_transformers_has_to_stay_a_separate_extra():
    assert conflicts(PROJECT["optional-dependencies"]["transformers"]) == {"transformers"}


def test_the_fla_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "fla_swap.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 0.02


@pytest.mark.parametrize(("card", "gigabytes"), [("h200", 141), ("b200", 180)])
def test_the_serve_examples_keep_the_defaults_in_a_layout_that_fits(card, gigabytes):
    config = yaml.safe_load((ROOT / "examples" / f"k3-{card}.yml").read_text())
    # Upstream's figures for a rank's weights, by ranks and attention data parallelism.
    weights = {(16, True): 210, (8, False): 213, (16, False): 115}
    layout = config["tensor_parallel_size"], config.get("enable_attention_dp", False)
    assert weights[layout] < gigabytes and "env_overrides" not in config
