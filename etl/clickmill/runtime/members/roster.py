"""This module starts a job's members, passes their messages on, and notices when one is lost."""

import queue
import threading
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from clickmill import errors
from clickmill.runtime.members.comms import Connection, ConnectionLostError, Endpoint
from clickmill.runtime.members.launchers import Launcher
from clickmill.runtime.members.member import Failure, Heartbeat, MemberConfig, Message
from clickmill.runtime.members.sites import Site
from clickmill.runtime.ranks.node import HEARTBEAT_TIMEOUT_SECONDS, STARTUP_TIMEOUT_SECONDS
from clickmill.runtime.tls import Credentials

POLL_SECONDS = 0.5
MAX_QUOTED_CHARACTERS = 300


@dataclass(eq=False)
class Member:
    """The job's handle on one of its members."""

    title: str
    """What messages call it, such as "server 2"."""
    site: Site
    log: Path
    log_start: int = 0
    """The bytes that earlier members have left in the log."""
    member_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    connection: Connection | None = None
    unsent: list[Message] = field(default_factory=list)
    """The messages that wait for it to connect."""
    last_heard_at: float = field(default_factory=time.monotonic)

    def describe_loss(self) -> str:
        """Returns a sentence that says that it was lost, with the last error in its log."""
        text = f"{self.title.capitalize()} on {self.site.resources.node} was lost"
        with suppress(OSError):
            own_text = self.log.read_bytes()[self.log_start :].decode(errors="replace")
            for line in reversed(own_text.splitlines()):
                if "Error" in line:
                    return f"{text} ({line[:MAX_QUOTED_CHARACTERS]})."
        return f"{text}."


class Lost(Message):
    """The event of a member's end. It is the last event of that member."""


class Roster:
    """The living members of a job."""

    def __init__(self, launcher: Launcher, module: str, message_type: Any, logs: Path) -> None:
        """Opens the job's port. Members run `module`, and send the types in `message_type`."""
        self._launcher = launcher
        self._module = module
        self._logs = logs
        self._credentials = Credentials.generate()
        self._members: dict[str, Member] = {}
        self._lock = threading.Lock()
        self._events: queue.SimpleQueue[tuple[Member, Message]] = queue.SimpleQueue()
        self._checked_at = time.monotonic()
        self._endpoint = Endpoint(self._credentials, message_type | Heartbeat | Failure)
        self._address = self._endpoint.listen(launcher.host, self._serve)

    def start(self, title: str, site: Site, threads: int) -> Member:
        """Starts a member. Messages can be sent to it at once."""
        log = self._logs / f"{title.replace(' ', '-')}.log"
        member = Member(title, site, log, log.stat().st_size if log.exists() else 0)
        self._members[member.member_id] = member
        config = MemberConfig(member.member_id, self._address, site.host, self._credentials)
        line = msgspec.json.encode(config)
        self._launcher.start(site, member.member_id, self._module, line, log, threads)
        return member

    def send(self, member: Member, message: Message) -> None:
        """Sends a message, or keeps it until the member has connected."""
        with self._lock:
            if member.connection:
                member.connection.send(message)
            else:
                member.unsent.append(message)

    def next_event(self) -> tuple[Member, Any] | None:
        """Returns a member and its next message or `Lost`, or None after a short wait.

        If a member reports an error that another would meet too, this raises that error.
        """
        self._find_silent_members()
        try:
            member, message = self._events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return None
        if member.member_id not in self._members:
            return None
        if isinstance(message, Failure):
            raise getattr(errors, message.kind, errors.ResourceError)(message.text)
        if isinstance(message, Lost):
            self.dismiss([member])
        return member, message

    def dismiss(self, members: list[Member]) -> None:
        """Ends these members, and drops whatever they still send."""
        by_site = defaultdict(list)
        for member in members:
            if self._members.pop(member.member_id, None):
                by_site[member.site.name].append(member)
                if member.connection:
                    member.connection.close()
        if by_site:
            for site in self._launcher.sites():  # A call to a site that is gone would time out.
                if site.name in by_site:
                    self._launcher.kill(site, [each.member_id for each in by_site[site.name]])

    def dismiss_all(self) -> None:
        """Ends all members."""
        self.dismiss(list(self._members.values()))

    def close(self) -> None:
        """Ends all members, and closes the job's port."""
        try:
            with suppress(errors.ResourceError):  # Members also end with their connections.
                self.dismiss_all()
        finally:
            self._endpoint.close()

    def _serve(self, connection: Connection) -> None:
        member = self._members.get(connection.receive().member_id)
        if member is None:
            connection.close()
            return
        with self._lock:
            member.connection = connection
            for message in member.unsent:
                connection.send(message)
        with suppress(ConnectionLostError):
            while True:
                member.last_heard_at = time.monotonic()
                message = connection.receive()
                if not isinstance(message, Heartbeat):
                    self._events.put((member, message))
        self._events.put((member, Lost()))

    def _find_silent_members(self) -> None:
        now = time.monotonic()
        seconds_since_check = now - self._checked_at
        if seconds_since_check < 2 * POLL_SECONDS:
            return
        self._checked_at = now
        for member in list(self._members.values()):
            if seconds_since_check > HEARTBEAT_TIMEOUT_SECONDS / 2:
                # This process was suspended, and so probably were the members.
                member.last_heard_at = now
            silence = now - member.last_heard_at
            if member.connection:
                is_lost = silence > HEARTBEAT_TIMEOUT_SECONDS
            else:
                is_running = self._launcher.is_running(member.site, member.member_id)
                is_lost = silence > STARTUP_TIMEOUT_SECONDS or not is_running
            if is_lost:
                self._events.put((member, Lost()))
