"""This module decides at which sites the servers and the trainers run."""

from collections.abc import Sequence

from clickmill.runtime.members.sites import Site
from clickmill.training.parameter_servers.settings import ServerSettings


def trainer_sites(sites: Sequence[Site]) -> list[Site]:
    """Returns the sites that run trainers."""
    return [site for site in sites if not site.is_for_servers]


def trainer_places(sites: Sequence[Site], settings: ServerSettings) -> list[tuple[Site, int]]:
    """Returns the site of each trainer, and its index there."""
    places = [
        (site, index) for site in trainer_sites(sites) for index in range(site.resources.rank_count)
    ]
    return places if settings.server_count else places[:1]


def set_aside_count(sites: Sequence[Site]) -> int:
    """Returns the number of sites that are set aside for servers."""
    return sum(site.is_for_servers for site in sites)


def server_hosts(sites: Sequence[Site]) -> list[Site]:
    """Returns the sites that can run servers, with one of each node before a second of any."""
    usable = [site for site in sites if site.is_for_servers] or list(sites)
    seen: dict[str, int] = {}
    ranked: list[tuple[int, int, Site]] = []
    for site in usable:
        seen[site.resources.node] = seen.get(site.resources.node, 0) + 1
        ranked.append((seen[site.resources.node], len(ranked), site))
    return [site for *_, site in sorted(ranked)]


def server_sites(sites: Sequence[Site], server_count: int) -> list[Site]:
    """Returns the site of each server."""
    hosts = server_hosts(sites)
    return [hosts[index % len(hosts)] for index in range(server_count)]


def default_server_count(sites: Sequence[Site]) -> int:
    """Returns one for each site that is set aside for servers, or else one for each node."""
    return set_aside_count(sites) or len({site.resources.node for site in sites})
