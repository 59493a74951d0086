"""`prepare` turns raw days into Parquet files that a model can learn from.

job.py directs the work, which has four steps:

1. Count the values in each day (../scan/).
2. Fit the transform to those counts (fit.py), unless one can be reused or is given (provider.py).
   With --grow, add the new days' values to that one (grow.py).
3. Write the Parquet files that are missing or out of date (write.py, outputs.py).
4. Commit them with the transform, and remove the results that they make wrong (invalidate.py).

An engine (engines/) does the computing in steps 2 and 3. Before the first step, days.py retires
days, recipes.py works out the settings, fit_days.py selects the days of a fit, checks.py protects
the user's files, and estimate.py sizes the job. cache_keys.py says what each result depends on, and
tasks.py holds what the workers run.
"""
