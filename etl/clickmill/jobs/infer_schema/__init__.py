"""The command `schema`, which infers a schema from the first rows of a log."""
