"""Manages a workspace: its folders, its manifest, its lease, and how results are committed."""
