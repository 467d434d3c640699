"""Where the TensorRT-LLM plugin is and what it would do, asked without needing the host."""

import importlib.util
from pathlib import Path


def plugin_dir() -> Path:
    """Return the folder to pass to `trtllm-serve --custom_module_dirs`."""
    spec = importlib.util.find_spec("trtllm_kimi_plugin")
    if spec is None or spec.origin is None:
        raise ImportError("trtllm_kimi_plugin is missing: reinstall trtllm-kimi")
    return Path(spec.origin).parent


def plugin_report() -> list[tuple[str, str]]:
    """Run the plugin's checks against the installed host; return a label and a verdict for each."""
    if importlib.util.find_spec("tensorrt_llm") is None:
        return [("TensorRT-LLM plugin", "inactive: tensorrt_llm is not installed")]
    try:
        from trtllm_kimi_plugin.models import report

        return report()
    except (RuntimeError, ValueError) as error:  # The strict setting, or a misspelt one.
        return [("TensorRT-LLM plugin", f"error: {error}")]
