"""`run` does whatever is not done yet of download, prepare, stats, cluster and report.

job.py runs those jobs in order, and needs.py estimates what they take together.
"""
