"""The real server under more load than it can take. The benchmarks share the helpers."""
