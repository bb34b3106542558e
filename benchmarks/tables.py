"""Reading a table of mixed columns into features, beside DuckDB's own read into Arrow."""

import argparse
import tempfile
import time
from pathlib import Path

import duckdb
import pyarrow

import otdist

FORMATS = "csv", "parquet", "jsonl"
# Three columns of each, so that the table has 30.
COLUMNS = {
    "price": "round(random() * 1000, 2)",
    "weight": "round(random() * 90, 3)",
    "rate": "round(random(), 4)",
    "balance": "round(random() * 20000 - 5000, 2)",
    "age": "(18 + random() * 70)::INTEGER",
    "visits": "(random() * 1000)::INTEGER",
    "member": "random() < 0.4",
    "zone": "['north', 'south', 'east', 'west'][1 + floor(random() * 4)::INTEGER]",
    "day": "DATE '2020-01-01' + (random() * 1000)::INTEGER",
    "score": "CASE WHEN random() > 0.1 THEN round(random(), 4) END",
}


def write_table(path, row_count):
    columns = [f"{sql} AS {name}_{copy}" for copy in "abc" for name, sql in COLUMNS.items()]
    with duckdb.connect() as connection:
        connection.execute("SELECT setseed(0)")
        query = f"COPY (SELECT {', '.join(columns)} FROM range({row_count:d})) TO ?"
        file_format = {".csv": "csv", ".parquet": "parquet", ".jsonl": "json"}[path.suffix]
        connection.execute(f"{query} (FORMAT {file_format})", [str(path)])


def read_with_duckdb(path):
    # Arrow, and so otdist, follows OMP_NUM_THREADS. Both readers get the same number of threads.
    with duckdb.connect(config={"threads": pyarrow.cpu_count()}) as connection:
        return connection.sql(f"FROM '{path}'").to_arrow_table()


def read_with_otdist(path):
    return otdist.embed(path, device="cpu")


def time_readers(path, repeats):
    """Return each reader's fastest time. The readers alternate, so that both see the same load."""
    seconds = {read_with_duckdb: [], read_with_otdist: []}
    for _ in range(repeats):
        for read, times in seconds.items():
            start = time.perf_counter()
            result = read(path)
            times.append(time.perf_counter() - start)
            del result
    return [min(times) for times in seconds.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    print("| format | DuckDB, seconds | otdist, seconds | ratio |\n|---|--:|--:|--:|")
    for file_format in arguments.formats:
        with tempfile.TemporaryDirectory() as directory:
            write_table(path := Path(directory, f"table.{file_format}"), arguments.rows)
            peer, ours = time_readers(path, arguments.repeats)
        print(f"| {file_format} | {peer:.3g} | {ours:.3g} | {ours / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
