"""Recipes: fitted from counts, saved as plain files, applied to rows."""
