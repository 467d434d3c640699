"""Each engine gets a process of its own: vLLM loads plugins once, and never frees all memory."""

import multiprocessing
import os
from collections.abc import Mapping
from concurrent.futures import Executor, ProcessPoolExecutor


def new_process(plugin: bool, variables: Mapping[str, str] = {}) -> Executor:
    """Return a new process, in which vLLM keeps its engine."""
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **variables}
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _prepare, (plugin, variables))


def _prepare(plugin: bool, variables: Mapping[str, str]) -> None:
    from importlib.metadata import entry_points

    os.dup2(2, 1)  # vLLM logs to standard output, where the tables go.
    named = os.environ.get("VLLM_PLUGINS")
    groups = [group for group in entry_points().groups if group.startswith("vllm.")]
    plugins = {point.name for group in groups for point in entry_points(group=group)}
    others = (plugins if named is None else set(named.split(","))) - {"trtllm_kimi"}
    os.environ["VLLM_PLUGINS"] = ",".join(sorted(others) + ["trtllm_kimi"] * plugin)
    os.environ.update(variables)
