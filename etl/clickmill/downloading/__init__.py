"""Brings raw days from the Hub or a mirror, and lets only checked files land."""
