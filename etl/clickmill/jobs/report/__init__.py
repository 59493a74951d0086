"""`report` writes report.html, one page with a workspace's statistics, clusters and models.

job.py gathers the results, page.py renders them, and assets/ has the page's scripts and styles.
"""
