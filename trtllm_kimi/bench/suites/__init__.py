"""One module a suite, each with `benchmarks() -> list[Benchmark]`."""
