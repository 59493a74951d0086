"""The GPU backend reads Parquet as the CPU does, with cuDF or with a stand-in for it."""

import string

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill import DataError
from clickmill.backends import GPU, BackendSettings, parity
from clickmill.backends.gpu import backend
from clickmill.backends.gpu.parquet_in import DecodedColumn
from clickmill.runtime.backend_choice import ON_HOST_NOTE
from tests.support.same_results import on_both

HASH_COLUMN = "categorical_feature_3"


def decode_like_cudf(device, path, groups, names):
    """Decodes Parquet on the host, in the way that cuDF documents.

    It verifies no checksum, skips bad digits, and leaves arbitrary values where cells are null.
    """
    found = []
    for column in pq.ParquetFile(path).read_row_groups(groups, names).columns:
        arrays = {"nulls": column.is_null().to_numpy()}
        if pa.types.is_integer(column.type):
            arrays["words"] = column.fill_null(99).to_numpy().astype(np.uint32)
        else:
            cells = column.fill_null("abc").to_pylist()
            digits = ["".join(c for c in cell if c in string.hexdigits) for cell in cells]
            arrays["words"] = np.array([int(each[:8] or "0", 16) for each in digits], np.uint32)
            arrays["lengths"] = np.array([len(cell) for cell in cells], np.int32)
            arrays["is_hex"] = np.array([a == b != "" for a, b in zip(cells, digits, strict=True)])
        found.append(DecodedColumn(**{name: device.upload(each) for name, each in arrays.items()}))
    return found


@pytest.fixture(params=["stand-in", pytest.param("cudf", marks=pytest.mark.hardware)])
def decoded_files(request, monkeypatch):
    """Gives the GPU backend a decoder, and lists the files that it is asked for."""
    decode, paths = decode_like_cudf, []
    if request.param == "cudf":
        pytest.importorskip("pylibcudf", reason="needs the extra gpu-cu12 or gpu-cu13")
        decode = backend.cudf_decoder()

    def noting(device, path, *others):
        paths.append(path.name)
        return decode(device, path, *others)

    monkeypatch.setattr(backend, "cudf_decoder", lambda: noting)
    return paths


@pytest.fixture
def table(synthetic):
    return pq.ParquetFile(next(synthetic(3000, "parquet")[0].glob("*.parquet"))).read()


def written(path, table, **options):
    pq.write_table(table, path, **{"write_page_checksum": True} | options)
    return path


def with_cell(table, name, cell):
    cells = table[name].to_pylist()
    column = pa.array([*cells[:1500], cell, *cells[1501:]], table[name].type)
    return table.set_column(table.column_names.index(name), name, column)


def fallbacks(result):
    return " ".join(each for each in result.fallbacks if each != ON_HOST_NOTE)


def test_decoder_passes_the_comparison(decoded_files):
    assert parity.compare(BackendSettings(GPU), [parity.READ]) == {parity.READ: None}
    assert decoded_files == ["sample.parquet"]


@pytest.mark.parametrize("part_rows", [2900, 3000])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_checked_pages_are_decoded_on_the_device(
    on, decoded_files, table, tmp_path, part_rows, version
):
    day = written(tmp_path / "day", with_cell(table, HASH_COLUMN, ""), data_page_version=version)
    assert not fallbacks(on_both(on, "prepare", day, part_rows=part_rows))
    assert "day" in decoded_files


@pytest.mark.slow
@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({}, {"write_page_checksum": False}, "its pages have no checksums"),
        ({HASH_COLUMN: "0x1F"}, {}, "pyarrow decoded"),
        ({HASH_COLUMN: "1234567g"}, {}, "pyarrow decoded"),
        ({HASH_COLUMN: "123456789"}, {}, "pyarrow decoded"),
        ({"label": 2}, {}, "pyarrow decoded"),
        ({"label": None}, {}, "pyarrow decoded"),
    ],
)
def test_other_files_are_left_to_the_cpu_by_name(
    on, decoded_files, table, tmp_path, change, options, words
):
    for name, cell in change.items():
        table = with_cell(table, name, cell)
    day = written(tmp_path / "day", table, **options)
    assert words in fallbacks(on_both(on, "prepare", day, bad_rows="skip"))


def test_large_row_group_is_left_to_the_cpu(on, decoded_files, table, tmp_path):
    day = written(tmp_path / "day", pa.concat_tables([table[:10]] * 300))
    assert "too large" in fallbacks(on_both(on, "prepare", day, part_rows=1000))
    assert "day" not in decoded_files


def test_without_a_decoder_the_cpu_decodes(on, synthetic, monkeypatch):
    monkeypatch.setattr(backend, "cudf_decoder", lambda: None)
    result = on_both(on, "prepare", synthetic(3000, "parquet"), part_rows=2000)
    assert fallbacks(result) == "The CPU decoded Parquet input, as cuDF is not available."


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_damaged_page_is_the_cpus_error(on, decoded_files, table, tmp_path, use_dictionary):
    """The damaged page still decodes, so only its checksum shows the damage."""
    day = written(tmp_path / "day", table, compression="none", use_dictionary=use_dictionary)
    chunk, content = pq.read_metadata(day).row_group(0).column(1), bytearray(day.read_bytes())
    end = chunk.data_page_offset + (0 if use_dictionary else chunk.total_compressed_size)
    content[end - 4] ^= 1  # This is in the last value of the first page.
    day.write_bytes(content)
    assert not pq.read_table(day).equals(table)
    errors = []
    for name in "cpu", "gpu":
        with pytest.raises(DataError, match="is damaged") as caught:
            on(name).prepare(day)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
    assert "day" not in decoded_files
