"""The commands. Each parses its arguments, calls one library function and formats the result.

The library is imported inside each command, so that ``--help`` does not import torch.
"""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from otdist import __version__
from otdist._cli import output
from otdist._cli.options import (
    EMBEDDING_OPTIONS,
    FUNCTION_OPTIONS,
    SCALING_OPTIONS,
    Json,
    check_metric_names,
    list_metric_options,
    name_paths,
    wrap_command,
)
from otdist._cli.process import is_first_rank, print_error
from otdist._metrics.registry import METRICS

Dataset = Annotated[Path, Argument(help="A directory, table, text file, array file or saved file.")]
OtherDataset = Annotated[Path, Argument(help="The dataset to compare it with.")]
Sources = Annotated[list[Path], Argument(help="Directories, tables, array files or saved files.")]
MetricName = Annotated[
    str | None,
    Option(
        metavar="NAME", callback=check_metric_names, help="Default: otdd with labels, else frechet."
    ),
]
Csv = Annotated[Path | None, Option(help="Also save the table to this CSV file.")]
Plot = Annotated[Path | None, Option(help="Save a figure: .png, .svg or .pdf.")]


def compare(
    a: Dataset,
    b: OtherDataset,
    metric: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            callback=check_metric_names,
            help="May be repeated. Default: frechet, and otdd if both have labels.",
        ),
    ] = None,
    **options: Any,
) -> output.Report:
    """Print the distances between two datasets."""
    from otdist._analysis.compare import compare_datasets

    result = compare_datasets(a, b, metric or None, **options)
    return result.to_dict(), output.format_comparison(result)


def fid(a: Dataset, b: OtherDataset, **options: Any) -> output.Report:
    """Print the FID between two sets of images, or their mu/sigma files."""
    from otdist._analysis.compare import compare_fid

    result = compare_fid(a, b, **options)
    return result.to_dict(), output.format_comparison(result)


def embed(
    source: Dataset,
    path: Annotated[Path, Option("--output", "-o", help="A .safetensors or .npz file.")],
    statistics: Annotated[
        bool, Option("--statistics", help="Save only the mean and covariance.")
    ] = False,
    float16: Annotated[bool, Option("--float16", help="Save the features as float16.")] = False,
    **options: Any,
) -> output.Report:
    """Save a dataset's embeddings or statistics. An interrupted run resumes."""
    from otdist._analysis.datasets import save_dataset

    summary = save_dataset(source, path, statistics=statistics, float16=float16, **options)
    lines = [*summary.describe(), f"Saved to {path}"]
    return asdict(summary) | {"output": str(path)}, lines


def pairwise(
    sources: Sources,
    target: Annotated[
        list[Path] | None, Option(help="A column. May be repeated. Default: the sources.")
    ] = None,
    metric: MetricName = None,
    csv: Csv = None,
    plot: Plot = None,
    **options: Any,
) -> output.Report:
    """Print a matrix of distances. An interrupted run resumes."""
    from otdist._analysis.exports import check_output_paths
    from otdist._analysis.pairwise import pairwise
    from otdist._runtime.files import get_cache_directory

    check_output_paths([*sources, *(target or ())], csv, figure=plot)
    options.setdefault("floor", True)
    if "checkpoint" not in options and options.get("cache", True):
        options["checkpoint"] = get_cache_directory("pairs")
    targets = name_paths(target) if target else None
    result = pairwise(name_paths(sources), targets, metric=metric, **options)
    if csv is not None and is_first_rank():
        result.save_csv(csv)
    if plot is not None and is_first_rank():
        result.plot(plot)
    return result.to_dict(), output.format_matrix(result)


def rank(
    target: Dataset,
    sources: Sources,
    metric: MetricName = None,
    augment: Annotated[
        list[str] | None,
        Option(help="A transform of one source, such as 'RandomRotation(15)'. May be repeated."),
    ] = None,
    csv: Csv = None,
    **options: Any,
) -> output.Report:
    """Sort candidate sources by their distance to a target."""
    from otdist._analysis.exports import check_output_paths
    from otdist._analysis.rank import rank

    check_output_paths([target, *sources], csv)
    options["augmentations"] = {text: text for text in augment} if augment else None
    result = rank(name_paths(sources), target, metric=metric, **options)
    if csv is not None and is_first_rank():
        result.save_csv(csv)
    return result.to_dict(), output.format_ranking(result)


def explain(
    a: Dataset,
    b: OtherDataset,
    html: Annotated[Path | None, Option(help="Save a page with plots and previews.")] = None,
    **options: Any,
) -> output.Report:
    """Split the distance between two datasets by term, class and row."""
    from otdist._analysis.explain import explain
    from otdist._analysis.exports import check_output_paths

    check_output_paths([a, b], html)
    result = explain(a, b, **options)
    if html is not None and is_first_rank():
        result.save_html(html)
    return result.to_dict(), output.format_explanation(result, html)


def correlate(
    table: Annotated[Path, Argument(help="A table with a distance and a score in each row.")],
    distance: Annotated[str | None, Option(help="The column of distances.")] = None,
    score: Annotated[str | None, Option(help="The column of scores.")] = None,
    target: Annotated[str | None, Option(help="The column that names each row's target.")] = None,
    predict: Annotated[
        list[float] | None, Option(help="A distance to predict the score of.")
    ] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Show how well distances predict measured scores."""
    from otdist._analysis.correlate import correlate_table
    from otdist._analysis.exports import check_output_paths

    check_output_paths([table], figure=plot)
    result, column_names = correlate_table(table, distance, score, target)
    if plot is not None:
        result.plot(plot, column_names)
    data = result.to_dict(predict or ())
    output.print_result(data, output.format_correlation(data, *column_names), as_json)


def cache(clear: Annotated[bool, Option("--clear", help="Delete its contents.")] = False) -> None:
    """Show or clear the cache of embeddings."""
    from otdist._embedding.cache import clear_cache, list_entries
    from otdist._runtime.files import get_cache_directory

    if clear:
        print(f"Freed {clear_cache() / 2**20:.1f} MiB")
    directory = get_cache_directory("embeddings")
    sizes = [path.stat().st_size for path in list_entries()]
    print(f"{directory}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"otdist {__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Distances between datasets."""


def create_app() -> typer.Typer:
    """Build the command line, with the metrics and options that the registry holds."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, callback=_parse_global_options)
    metric_options = list_metric_options() | SCALING_OPTIONS
    # "\b" keeps the help formatter from rewrapping the paragraph.
    metrics = "\n".join(["\b", "Metrics:", *(f"  {m.name:<14}{m.description}" for m in METRICS)])
    for command, names, shared_options, epilog in (
        (compare, ("encoder", "samples", "floor"), metric_options, metrics),
        (fid, (), {}, None),
        (embed, ("encoder",), {}, None),
        (pairwise, ("encoder", "samples", "floor", "checkpoint"), metric_options, metrics),
        (rank, ("encoder", "correct", "samples", "repeats"), metric_options, metrics),
        (explain, ("encoder", "outliers", "permutations", "samples"), metric_options, None),
    ):
        options = {name: FUNCTION_OPTIONS[name] for name in names} | shared_options
        app.command(epilog=epilog)(wrap_command(command, options | EMBEDDING_OPTIONS))
    app.command()(correlate)
    app.command()(cache)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input gives one line on stderr and a nonzero exit status."""
    # POT would import these if they were installed, which takes seconds.
    for library in ("JAX", "CUPY", "TENSORFLOW"):
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{library}", "1")
    arguments = arguments or sys.argv[1:] or ["--help"]
    try:
        sys.exit(create_app()(arguments, "otdist", standalone_mode=False) or 0)
    except typer.TyperException as error:
        print_error(error.format_message())
        sys.exit(2)
    except (ValueError, OSError, MemoryError, ImportError) as error:
        print_error(str(error) or type(error).__name__)
        sys.exit(1)
