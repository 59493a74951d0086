"""Every failure that clickmill reports. A message says what, where, and what to do next."""


class ClickmillError(Exception):
    """The base of all errors that clickmill raises."""


class DataError(ClickmillError, ValueError):
    """The input is missing, damaged or not a click log."""


class UsageError(ClickmillError, ValueError):
    """An option is invalid, or contradicts another."""


class WorkspaceError(ClickmillError):
    """The workspace cannot be read or written as it stands."""


class ResourceError(ClickmillError):
    """Memory, disk space or workers are lacking."""
