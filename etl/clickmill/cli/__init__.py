"""The command line, which parses options, runs a job, and prints its result."""
