"""Gives the workspace the schema that a command names with --schema, --label or --transform."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from clickmill.errors import ClickmillError, DataError, UsageError
from clickmill.jobs.cluster.columns import default_columns
from clickmill.jobs.cluster.options import CLUSTER_SETTINGS
from clickmill.jobs.options import CRITEO_SCHEMA, SchemaOptions
from clickmill.jobs.scan.inputs import available_files
from clickmill.jobs.session import PREPARE_SETTINGS, SCHEMA_SETTINGS, Session
from clickmill.log_schema import LABEL, FileSettings, LogSchema
from clickmill.schema import Schema
from clickmill.sources.file_format import FileProbe, RawFile
from clickmill.storage import toml
from clickmill.storage.files import copy_file, write_file
from clickmill.transform.metadata import SIDE_TABLES, check_files, read_metadata
from clickmill.workspace.layout import SCHEMA

_SCHEMA_BOUND_CLUSTER_SETTINGS = "columns", "centers", "saved"
_CRITEO_COLUMN_COUNTS = range(39, 42)
"""Criteo's files have 39 features, and may have a label and an id."""
_OWN_LOG_REMEDY = (
    "If this is not Criteo's log, name its label with --label NAME, or its schema with --schema."
)


@dataclass(frozen=True)
class SchemaSource:
    """Where the workspace's schema came from. The manifest stores it under these names."""

    source: str = ""
    """The name of a built-in schema or the path of a file, or empty if there is neither."""
    text: str = ""
    """The text that the schema had when it was adopted."""
    is_inferred: bool = False
    """Whether clickmill wrote that text, and may therefore replace it."""
    side_tables: dict[str, list[int]] = field(default_factory=dict)
    """The size and the modification time that each local side table had, by its path."""


@contextmanager
def using_schema(
    session: Session, inputs: Sequence[str], transform: str | None = None
) -> Iterator[None]:
    """Makes the requested schema the workspace's. Without a request, it keeps its last one.

    `transform` is the value of --transform, whose schema is adopted if no other is named. If the
    block fails because a user's own log is read as Criteo's, the error says how to name a schema.
    """
    _adopt_schema(session, inputs, transform)
    manifest = session.workspace.manifest
    is_default = not (manifest.schema.log or session.options.select(SchemaOptions).schema)
    try:
        yield
    except DataError as error:
        if is_default and not manifest.counted and _is_other_table(session, inputs):
            error.args = (f"{error}\n{_OWN_LOG_REMEDY}",)
        raise


def _is_other_table(session: Session, inputs: Sequence[str]) -> bool:
    """Returns whether the first file is a table whose columns are clearly not Criteo's."""
    from clickmill.sources.logs.formats.selection import recognize

    try:
        first_file = _require_files(session, inputs)[0]
        columns = recognize(FileProbe(first_file), FileSettings(), None, ()).columns
    except ClickmillError:
        return False
    return len(columns) > 1 and len(columns) not in _CRITEO_COLUMN_COUNTS


def _adopt_schema(session: Session, inputs: Sequence[str], transform: str | None) -> None:
    options = session.options.select(SchemaOptions)
    previous = SchemaSource(**session.workspace.manifest.request.options.get(SCHEMA_SETTINGS, {}))
    if options.schema == CRITEO_SCHEMA:
        _set_schema(session, None, SchemaSource())
    elif options.schema:
        _adopt_file(session, inputs, options.schema, previous)
    elif options.label:
        _adopt_inferred(session, inputs, options.label, previous)
    elif transform:
        _adopt_from_transform(session, Path(transform))
    else:
        _warn_of_changed_files(session, previous)


def _adopt_file(session: Session, inputs: Sequence[str], name: str, previous: SchemaSource) -> None:
    from clickmill.sources.logs.schema_file import built_in_schemas, parse_schema

    if name in built_in_schemas():
        origin = SchemaSource(name, built_in_schemas()[name])
    else:
        origin = SchemaSource(session.layout.stored_path(Path(name)), toml.read_text(Path(name)))
    source = f"schema {name}"
    schema = parse_schema(origin.text, source)
    current = session.workspace.manifest.schema.log
    # Binding it again might decide otherwise on today's files, and so make all days be read again.
    is_same = current and previous.text and schema == parse_schema(previous.text, source)
    if is_same and not (schema.joins and available_files(session, inputs)):
        _set_schema(session, current, replace(origin, side_tables=previous.side_tables))
    else:
        _bind(session, inputs, schema, origin, source, Path(name).parent)


def _adopt_inferred(
    session: Session, inputs: Sequence[str], labels: Sequence[str], previous: SchemaSource
) -> None:
    from clickmill.sources.logs.inference.schema_text import infer_schema
    from clickmill.sources.logs.schema_file import parse_schema

    if current := session.workspace.manifest.schema.log:
        known_labels = [column.name.casefold() for column in current.with_role(LABEL)]
        if known_labels == [label.casefold() for label in labels]:
            session.progress.info("The workspace keeps its schema, which has this label.")
            return
    inferred = infer_schema(_require_files(session, inputs), labels)
    session.progress.info(inferred.text)
    path = _save_text(session, inferred.text, previous)
    for warning in inferred.warnings:
        session.progress.warn(warning)
    if inferred.ambiguities:
        where = path or "the output of `clickmill schema`"
        raise DataError(
            "\n".join([*inferred.ambiguities, f"Edit {where}, and name it with --schema."])
        )
    if path:
        session.progress.info(f"The schema is kept in {path}. To change it, use --schema.")
    origin = SchemaSource(session.layout.stored_path(path) if path else "", inferred.text, True)
    source = f"the inferred schema {path or ''}".strip()
    _bind(session, inputs, parse_schema(inferred.text, source), origin, source, Path())


def _save_text(session: Session, text: str, previous: SchemaSource) -> Path | None:
    """Writes an inferred schema for the user to edit, but never over a file that they wrote."""
    if session.workspace.is_read_only:
        return None
    path = session.layout.root / SCHEMA
    own_texts = [text, previous.text] if previous.is_inferred else [text]
    if path.exists() and path.read_bytes() not in [each.encode() for each in own_texts]:
        path = session.run_folder / SCHEMA
    write_file(path, [text.encode()])
    return path


def _adopt_from_transform(session: Session, folder: Path) -> None:
    metadata = read_metadata(folder)
    log = metadata.schema.log
    if log is None or log == session.workspace.manifest.schema.log:
        return
    if not session.workspace.is_read_only:
        check_files(folder, metadata, [f"{SIDE_TABLES}/{name}" for name in log.table_files])
        for name in log.table_files:
            copy_file(folder / SIDE_TABLES / name, session.layout.side_tables / name)
    _set_schema(session, log, SchemaSource())


def _bind(
    session: Session,
    inputs: Sequence[str],
    schema: LogSchema,
    origin: SchemaSource,
    source: str,
    folder: Path,
) -> None:
    from clickmill.sources.logs.binding import bind_schema

    bound = bind_schema(schema, _require_files(session, inputs), source, folder)
    if not session.workspace.is_read_only:
        # A failure of this command brings the current schema back, so its tables have to stay.
        current = session.workspace.manifest.schema.log
        for path in session.layout.side_tables.glob("*.parquet"):
            if not current or path.name not in current.table_files:
                path.unlink()
        for name, content in bound.tables.items():
            write_file(session.layout.side_tables / name, [content], durable=True)
    for warning in bound.warnings:
        session.progress.warn(warning)
    paths = [folder / join.path for join in schema.joins if (folder / join.path).is_file()]
    stamps = {session.layout.stored_path(path): _stamp(path) for path in paths}
    _set_schema(session, bound.schema, replace(origin, side_tables=stamps))


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _warn_of_changed_files(session: Session, origin: SchemaSource) -> None:
    """Warns if the schema file or a side table has changed. One that is gone does no harm."""
    root = session.layout.root
    changed = [
        root / name
        for name, stamp in origin.side_tables.items()
        if (root / name).is_file() and _stamp(root / name) != stamp
    ]
    with suppress(UsageError):
        if origin.source.endswith(".toml") and toml.read_text(root / origin.source) != origin.text:
            changed.append(root / origin.source)
    for path in changed:
        session.progress.warn(f"{path} has changed. It is read again only with --schema.")


def _require_files(session: Session, inputs: Sequence[str]) -> list[RawFile]:
    if files := available_files(session, inputs):
        return files
    raise DataError("A new schema needs a log to read, and there is none.\nName one as INPUT.")


def _set_schema(session: Session, log: LogSchema | None, origin: SchemaSource) -> None:
    manifest = session.workspace.manifest
    old_schema = manifest.schema
    manifest.set_schema(Schema.from_log(log) if log else None)
    session.settings(SCHEMA_SETTINGS, SchemaSource, **vars(origin))
    if bool(log) != bool(old_schema.log):  # Criteo's logs have another default than users' own.
        manifest.request.options.get(PREPARE_SETTINGS, {}).pop("min_count", None)
    features = {*manifest.schema.dense, *manifest.schema.scalar_categorical}
    for name, settings in manifest.request.options.items():
        if name.partition(":")[0] != CLUSTER_SETTINGS:
            continue
        # The default columns follow the schema. Chosen ones stay for as long as it has them.
        columns = tuple(settings.get("columns", ()))
        has_new_defaults = (
            columns == default_columns(old_schema) != default_columns(manifest.schema)
        )
        if has_new_defaults or not features.issuperset(columns):
            for key in _SCHEMA_BOUND_CLUSTER_SETTINGS:
                settings.pop(key, None)
