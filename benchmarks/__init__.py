"""These benchmarks measure clickmill's speed and memory, and compare it with other libraries.

`speed`, `serving`, `scale`, `loader` and `gpu` are the programs that the Makefile's `bench` targets
run, and `gpu_check` is `make gpu-check`. The scripts in peers/ are the baselines.
"""
