"""Holds facts about the data set that Criteo has published. docs/download.md gives the sources."""

LICENCE = "Criteo's click logs are licensed CC BY-NC-SA 4.0: for non-commercial use only."

DAY_ROWS = (
    *(195_841_983, 199_563_535, 196_792_019, 181_115_208, 152_115_810, 172_548_507),
    *(204_846_845, 200_801_003, 193_772_492, 198_424_372, 185_778_055, 153_588_700),
    *(169_003_364, 194_216_520, 194_081_279, 187_154_596, 177_984_934, 163_382_602),
    *(142_061_091, 156_534_237, 193_627_464, 192_215_183, 189_747_893, 178_274_637),
)
"""The number of rows in each day, from day_0 to day_23."""

# These averages are used to estimate a file's rows from its size, before it is downloaded.
PARQUET_BYTES_PER_ROW = 63
GZIP_BYTES_PER_ROW = 84
