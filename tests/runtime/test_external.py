from clickmill.runtime.executors.external import capacity_of


def test_workers_are_counted_while_the_client_refreshes_its_copy(client, monkeypatch):
    refresh = client._update_scheduler_info

    async def then_the_timer(n_workers=0):
        await refresh(n_workers)
        await refresh()

    monkeypatch.setattr(client, "_update_scheduler_info", then_the_timer)
    assert not client.scheduler_info(n_workers=-1)["workers"]
    assert capacity_of(client, 10**10, is_asked=False).slots == 2
