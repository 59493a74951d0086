"""`assign` gives raw rows their clusters, with a clustering that `cluster` has saved."""
