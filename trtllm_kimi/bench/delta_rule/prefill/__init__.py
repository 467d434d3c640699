"""Benchmarks of `kda_prefill`."""
