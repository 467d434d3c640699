"""The public home of `workspace_size`.

Python binds a submodule to its package's attribute of the same name, but only on the first import.
`trtllm_kimi.ops` makes that import itself and then binds the function, which so stays in place.
"""

from trtllm_kimi.ops.mla.decode import mla_decode, workspace_size

__all__ = ["mla_decode", "workspace_size"]
