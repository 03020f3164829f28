"""The benchmark behind docs/performance.md. `make bench` runs it."""
