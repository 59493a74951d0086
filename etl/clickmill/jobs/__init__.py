"""The jobs: each brings one part of a workspace up to date."""
