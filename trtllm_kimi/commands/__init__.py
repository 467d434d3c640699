"""The subcommands of `trtllm-kimi`, except `bench`, which lives with the benchmarks."""
