"""Implements `clickmill graph neighbours`, which lists the nodes nearest to one."""
