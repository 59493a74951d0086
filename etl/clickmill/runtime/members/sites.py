"""This module describes the places where a job can start its members."""

from dataclasses import dataclass

from clickmill.runtime.ranks.resources import NodeResources


@dataclass(frozen=True, kw_only=True)
class Site:
    """This machine, or the machine or container of one Dask worker."""

    name: str
    """The worker's address, which identifies the site."""
    host: str
    """The IP address on which its members listen."""
    resources: NodeResources
    """Its memory, its GPUs, and the number of trainers that it runs."""
    is_for_servers: bool = False
    """Whether it is set aside for servers, and so runs no trainer."""
