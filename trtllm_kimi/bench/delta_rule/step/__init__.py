"""Benchmarks of `kda_decode` and `kda_verify`."""
