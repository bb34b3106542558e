"""Results as JSON, or as lines and tables, on the stdout of rank 0."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from otdist._cli.process import is_first_rank
from otdist._runtime.terminal import create_console, escape_unprintable

if TYPE_CHECKING:
    from otdist._analysis.compare import Comparison
    from otdist._analysis.explain import Explanation
    from otdist._analysis.pairwise import Pairwise
    from otdist._analysis.rank import Ranking

# Wide enough that Rich never wraps or truncates a cell.
_CONSOLE_WIDTH = 1 << 16
# The terminal shows a summary. The JSON object and the HTML page have every outlier.
_MAX_PRINTED_OUTLIERS = 5

Blocks = Iterator[str | Table]
#: A command's result as a JSON object, and as lines and tables.
Report = tuple[dict[str, Any], Iterable[str | Table]]


def print_result(data: dict[str, Any], blocks: Iterable[str | Table], as_json: bool) -> None:
    if not is_first_rank():
        return
    if as_json:
        print(json.dumps(data, indent=2, allow_nan=False))
        return
    for block in blocks:
        if isinstance(block, str):
            print(escape_unprintable(block))
        else:
            create_console(stderr=False, width=_CONSOLE_WIDTH).print(block)


def format_comparison(comparison: "Comparison") -> Blocks:
    from otdist._analysis.datasets import describe_pair

    results = {name: result.to_dict() for name, result in comparison.items()}
    formats = {"value": ".7g", "lower": ".7g", "upper": ".7g", "floor": ".3g", "seconds": ".2f"}
    keys = [key for key in formats if any(key in result for result in results.values())]
    rows = [
        [name, *(_format_cell(result.get(key), formats[key]) for key in keys)]
        for name, result in results.items()
    ]
    yield from (*describe_pair(comparison.a, comparison.b), "")
    yield _build_table(["metric", *keys], rows)
    yield from ["", *comparison.notes] if comparison.notes else ()


def format_matrix(matrix: "Pairwise") -> Blocks:
    for index, dataset in enumerate(matrix.datasets):
        floor = matrix.floors[index] if matrix.floors else None
        first, *others = dataset.describe()
        yield from (first + ("" if floor is None else f", floor {floor:.3g}"), *others)
    rows = [[name, *row] for name, row in zip(matrix.sources, matrix.values.tolist(), strict=True)]
    yield from ("", _build_table([matrix.metric, *matrix.targets], rows, ".5g"))
    yield from ["", *matrix.notes] if matrix.notes else ()


def format_ranking(ranking: "Ranking") -> Blocks:
    header, *rows = ranking.to_rows()
    yield from (f"Nearest to {ranking.target} first", "")
    yield _build_table(header, [[*cells, "tied" if is_tied else ""] for *cells, is_tied in rows])
    yield from ("", *(line for dataset in ranking.datasets for line in dataset.describe()), "")
    if ranking[0].size is not None:
        yield f"value: {ranking.metric} minus each dataset's distance to itself, so 0 means alike."
    else:
        yield f"value: {ranking.metric} on all rows, which favors large datasets."
    yield from ranking.notes


def format_explanation(result: "Explanation", html_path: Path | None) -> Blocks:
    from otdist._analysis.datasets import describe_pair
    from otdist._analysis.html_report import select_largest_classes

    yield from describe_pair(result.a, result.b)
    frechet_test, transport_terms = result.frechet_chance, ""
    frechet_terms = f"means {result.mean_share:.0%}, covariances {result.covariance_share:.0%}"
    if result.flows is not None:
        transport_terms = f"features {result.feature_share:.0%}, labels {result.label_share:.0%}"
    rows = [
        ["frechet", result.frechet, frechet_test.floor, frechet_test.p_value, frechet_terms],
        [result.metric, result.value, result.floor, result.p_value, transport_terms],
    ]
    yield from ("", _build_table(["metric", "value", "floor", "p", "made of"], rows))
    if (proportions := result.proportions_a) is not None:
        destinations, rows = result.get_destinations(), []
        for index in select_largest_classes(proportions):
            source, target, fraction = destinations[index]
            rows.append([source, f"{proportions[index]:.1%}", target, f"{fraction:.0%}"])
        yield from ("", _build_table(["class of A", "of A", "goes mostly to", "fraction"], rows))
    if result.crossed:
        yield f"Check the label map: {len(result.crossed)} classes go mostly to another name."
    for letter, outliers in zip("AB", (result.outliers_a, result.outliers_b), strict=True):
        rows = [[row.id, row.label, row.cost] for row in outliers[:_MAX_PRINTED_OUTLIERS]]
        yield from ("", _build_table([f"costliest of {letter}", "label", "cost"], rows))
    yield from ["", *result.notes] if result.notes else ()
    if html_path is not None:
        yield from ("", f"Saved to {html_path}")


def format_correlation(data: dict[str, Any], distance_name: str, score_name: str) -> Blocks:
    rows = [["all", data["pearson"], data["spearman"]]]
    rows += [[name, *coefficients.values()] for name, coefficients in data["per_target"].items()]
    if data["per_target"]:
        rows.append(["mean over targets", data["mean_pearson"], data["mean_spearman"]])
    yield from (_build_table(["target", "Pearson", "Spearman"], rows), "")
    yield f"{score_name} = {data['intercept']:.4g} {data['slope']:+.4g} x {distance_name}"
    if data["predictions"]:
        rows = [list(prediction.values()) for prediction in data["predictions"]]
        yield from ("", _build_table([distance_name, score_name, "90% from", "to"], rows))


def _build_table(header: Sequence[str], rows: list[list[Any]], float_format: str = ".4g") -> Table:
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(header):
        table.add_column(escape_unprintable(heading), justify="right" if index else "left")
    for row in rows:
        table.add_row(*(_format_cell(cell, float_format) for cell in row))
    return table


def _format_cell(cell: Any, float_format: str) -> str:
    if isinstance(cell, float):
        return format(cell, float_format)
    return "" if cell is None else escape_unprintable(str(cell))
