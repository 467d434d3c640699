"""The benchmark of the routed experts."""
