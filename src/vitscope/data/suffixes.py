"""The extensions of files that hold or list many images. It imports no torch."""

CSV = ".csv", ".tsv"
WORKBOOKS = ".xlsx", ".xlsm"
OTHER_WORKBOOKS = ".xls", ".xlsb", ".ods", ".numbers"
JSON = ".jsonl", ".ndjson", ".json"
TABLES = *CSV, *WORKBOOKS, *OTHER_WORKBOOKS, *JSON
ARCHIVES = ".tar", ".tar.gz", ".tgz"
SHARDS = ".parquet", *ARCHIVES


def is_table(path: object) -> bool:
    return str(path).lower().endswith(TABLES)


def is_shard(path: object) -> bool:
    return str(path).lower().endswith(SHARDS)


def is_data_file(path: object) -> bool:
    return str(path).lower().endswith((*TABLES, *SHARDS, ".npz"))
