"""The jobs, with one folder for each command, and the framework that they share.

`command.py` describes what a command's folder holds, and is the place to start reading.
"""
