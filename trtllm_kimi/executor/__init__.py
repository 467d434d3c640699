"""A single-device executor with TensorRT-LLM's LLM API. Its public names are in `trtllm_kimi`."""
