"""`trtllm-kimi plugin-dir`."""

import argparse

from trtllm_kimi.plugin_info import plugin_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The subcommand has none."""


def run(args: argparse.Namespace) -> int:
    print(plugin_dir())
    return 0
