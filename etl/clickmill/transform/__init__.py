"""The default recipe: fitted from counts, saved as plain files, applied to rows."""
