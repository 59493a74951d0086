"""This package keeps validation and test rows out of every fit, for `train` and `export`.

`prepare` fits its transform before anyone has chosen a train/validation split, so the transform
may have seen the held-out rows. A held-out day may also be a copy of a training day. Either would
make a model's metrics look better than they are.

- split.py defines the train/validation split, and refuses days that are exact copies of each other.
- overlap.py refuses a held-out day that is largely a copy of training rows, which copied_rows.py
  tells from rows that are equal by chance.
- refit.py decides whether the transform must be fitted again on the training rows alone, and
  returns the rows to use.
- refit_write.py does that refit, and writes a second copy of the prepared rows.
- generations.py finds the days that need no copy, in a workspace whose transform has grown.
- refit_parts.py gets the raw values for it, from the raw files or by decoding crit_parquet/.
  `predict` uses this too.
- refit_tasks.py holds what the workers run.
"""
