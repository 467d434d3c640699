"""Triton's interpreter, for machines without a GPU, less the work that has no effect."""

import dataclasses
import importlib.util
import os


def interpret_triton():
    """Triton reads the variable when a kernel is defined, so call this before any is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    # Each integer sum is repeated in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Every call of a device function patches the language again. Once a launch and module will do.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
