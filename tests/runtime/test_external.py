"""The workers of an external cluster are counted correctly while its client refreshes."""

from contextlib import closing

from distributed import Client

from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings


class JustRefreshedClient(Client):
    """A client whose timer has just removed the workers from its copy of the cluster's state."""

    def scheduler_info(self, *arguments, **options):
        return super().scheduler_info(*arguments, **options) | {"workers": {}}


def test_workers_are_counted_while_the_client_refreshes_its_copy(client):
    with (
        JustRefreshedClient(client.scheduler.address, set_as_default=False) as refreshed,
        closing(Runtime(RuntimeSettings(refreshed), Progress(quiet=True))) as runtime,
    ):
        assert runtime.capacity().slots == 2
