"""The report: a page that draws itself from the results that it holds."""
