"""Benchmarks of MLA."""
