from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings


def test_workers_are_counted_while_the_client_refreshes_its_copy(client, monkeypatch):
    refresh = client._update_scheduler_info

    async def then_the_timer(n_workers=0):
        await refresh(n_workers)
        await refresh()

    monkeypatch.setattr(client, "_update_scheduler_info", then_the_timer)
    assert not client.scheduler_info(n_workers=-1)["workers"]
    assert Runtime(RuntimeSettings(client), Progress(quiet=True)).capacity().slots == 2
