"""Benchmarks inside other projects."""
