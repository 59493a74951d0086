"""How clickmill writes files, and later knows them again."""
