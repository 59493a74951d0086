"""This module has a Dask client that tests pass as `client=` to watch or disturb a job."""

from distributed import Client


class WatchedClient(Client):
    """A second client of the cluster that `client` uses.

    It counts the tasks that it is given, and calls `before_task` before it submits each.
    """

    def __init__(self, client, before_task=lambda: None):
        super().__init__(client.scheduler.address, set_as_default=False)
        self.task_count = 0
        self.before_task = before_task

    def submit(self, *arguments, **options):
        self.before_task()
        self.task_count += 1
        return super().submit(*arguments, **options)
