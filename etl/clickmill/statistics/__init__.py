"""All that is worked out from the counts: shapes, click rates, drift, plans and findings."""
