"""`report` writes report.html, one page with a workspace's statistics, clusters and models.

- job.py gathers the results, and decides whether the page has to be written again.
- columns.py, days.py, vocabulary.py, clusterings.py, models.py and settings.py each compute what
  one section shows, and headlines.py ranks the findings that open the page.
- page.py renders the file, and assets/ has its scripts and styles.
"""
