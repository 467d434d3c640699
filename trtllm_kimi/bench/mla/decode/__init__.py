"""Benchmarks of `mla_decode`."""
