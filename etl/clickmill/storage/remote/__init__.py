"""Reads files from web servers and object stores. Other packages start from `urls`."""
