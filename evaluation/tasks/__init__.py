"""Standard benchmarks by name: `catalog.py` has them as data."""
