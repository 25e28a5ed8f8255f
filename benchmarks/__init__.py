"""Speed and memory, each beside its rival in the same run. See docs/benchmarks.md."""
