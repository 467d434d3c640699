"""Benchmarks of KDA and GDN."""
