"""Seeded, Terabyte-shaped days for demos, tests and benchmarks."""
