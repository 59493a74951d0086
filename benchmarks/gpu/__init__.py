"""The GPU backend beside its targets and its peers: `make bench-gpu`."""
