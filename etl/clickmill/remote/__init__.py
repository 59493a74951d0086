"""Files on other machines: over HTTP, or through fsspec."""
