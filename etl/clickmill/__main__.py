"""Starts the command line for `python -m clickmill`."""

from clickmill.cli.main import main

main()
