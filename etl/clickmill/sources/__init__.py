"""Finds, recognises and reads raw days."""
