"""The `trtllm-kimi` command."""

import argparse
import importlib
import io
import logging
import sys
from collections.abc import Sequence

# Each module has `add_arguments(parser)` and `run(args) -> int`. Only the chosen one is imported,
# so that `--help` does not wait for PyTorch.
_COMMANDS = {
    "generate": ("commands.generate", "complete prompts with a checkpoint"),
    "demo": ("commands.demo", "serve a mixed batch on a built-in model with random weights"),
    "bench": ("bench.command", "check and time the kernels beside their peers"),
    "doctor": ("commands.doctor", "print versions, the GPU and the kernel that each op takes"),
    "plugin-dir": ("commands.plugin_dir", "print the folder for --custom_module_dirs"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. Return 0, 1 for an error, or 130 after Ctrl-C; bad usage exits with 2."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Generated text must print in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parse(sys.argv[1:] if argv is None else list(argv))
        return args.run(args)
    except KeyboardInterrupt:
        print("trtllm-kimi: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if (message := _user_message(error)) is None:
            raise
        print(f"trtllm-kimi: error: {message}", file=sys.stderr)
        return 1


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="trtllm-kimi", description="KDA and MLA attention for Kimi K3."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(f"trtllm_kimi.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def _user_message(error: Exception) -> str | None:
    """Word an error that the user can mend. Any other is a bug, and keeps its traceback."""
    import pydantic
    import torch

    from trtllm_kimi.json_files import describe

    if isinstance(error, pydantic.ValidationError):
        return describe(error)
    if isinstance(error, ValueError | OSError | ImportError | MemoryError | torch.OutOfMemoryError):
        return str(error) or type(error).__name__
    return None
