"""The NVTabular engine: its own environment, the script that runs there, and what they exchange."""
