"""`trtllm-kimi bench`: checked timings of the ops beside their peers and the memory floor."""
