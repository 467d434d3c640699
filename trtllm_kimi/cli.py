"""The `trtllm-kimi` command."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from trtllm_kimi import __version__
from trtllm_kimi.commands.interrupts import handling_interrupts, interrupts_after_imports

# Each module has `add_arguments(parser)` and `run(args) -> int`. Only the chosen one is imported,
# so that `--help` does not wait for PyTorch.
_COMMANDS = {
    "generate": ("commands.generate", "complete prompts with a checkpoint"),
    "demo": ("commands.demo", "serve a mixed batch on a built-in model with random weights"),
    "bench": ("bench.command", "check and time the kernels beside their peers"),
    "doctor": ("commands.doctor", "print versions, the GPU and the kernel that each op takes"),
    "plugin-dir": ("commands.plugin_dir", "print the folder for --custom_module_dirs"),
}

_USER_ERRORS = (ValueError, OSError, ImportError, MemoryError, FloatingPointError)
_INTERRUPTED = "trtllm-kimi: interrupted"
_NO_MEMORY = ("out of memory", "allocate memory")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return its status.

    That is 0, 1 for an error, 130 after Ctrl-C, or 141 if the output's reader has gone. Bad usage
    exits with 2.
    """
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Generated text must print in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.stdout is None:  # `print` would drop the results without a word.
            raise OSError("standard output is closed")
        try:
            with handling_interrupts(_exit_interrupted):
                args = _parse(sys.argv[1:] if argv is None else list(argv))
            with interrupts_after_imports():
                return args.run(args)
        finally:
            _flush_output()
    except KeyboardInterrupt:
        print(_INTERRUPTED, file=sys.stderr)
        return 130
    except BrokenPipeError:  # As under `| head`, where programs end quietly.
        return 141
    except Exception as error:
        if (message := _user_message(error)) is None:
            raise
        one_line = " ".join(filter(None, map(str.strip, message.splitlines())))
        print(f"trtllm-kimi: error: {one_line}", file=sys.stderr)
        return 1


def _exit_interrupted(*_: object) -> NoReturn:
    """End at once, during the seconds in which PyTorch is imported. There is nothing to undo."""
    print(_INTERRUPTED, file=sys.stderr, flush=True)
    os._exit(130)


def _flush_output() -> None:
    """Meet a failed write here: at exit, Python would report it as an ignored exception."""
    try:
        sys.stdout.flush()
    except OSError as error:
        # The text stays in the buffer, and needs somewhere to go at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise OSError(error.errno, f"cannot write to standard output: {error.strerror}") from None


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="trtllm-kimi", description="KDA and MLA attention for Kimi K3."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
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
    # Nothing is imported that the command did not: the error may be that it cannot be.
    pydantic, torch = sys.modules.get("pydantic"), sys.modules.get("torch")
    if pydantic and isinstance(error, pydantic.ValidationError):
        from trtllm_kimi.json_files import describe

        return describe(error)
    if isinstance(error, _USER_ERRORS):
        return str(error) or type(error).__name__
    # Only the GPU allocator's error has a class. The CPU's and the driver's are told by their text.
    if torch and isinstance(error, RuntimeError):
        text = str(error)
        if isinstance(error, torch.OutOfMemoryError) or any(cue in text for cue in _NO_MEMORY):
            return text.partition("\n")[0]
    return None
