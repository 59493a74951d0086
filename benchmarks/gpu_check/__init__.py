"""All that needs a real GPU, in one command and one report: `make gpu-check`."""
