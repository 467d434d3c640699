"""Attention libraries, and the manager that chooses among them."""
