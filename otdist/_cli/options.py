"""The options that several commands share, and their conversion to the library's arguments."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import BadParameter, Option

from otdist._cli.output import Report, print_result
from otdist._cli.process import start_computation
from otdist._metrics.registry import METRICS, find_metrics_with_option, get_metric

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

#: Each option's type and help. One that is not given is left to the library's default.
OptionTable = dict[str, tuple[Any, str]]

EMBEDDING_OPTIONS: OptionTable = {
    "column": (list[str], "A table's data column, by name or position from 0. May be repeated."),
    "label_column": (str, "The table column with the labels."),
    "exclude_columns": (list[str], "A table column to leave out. May be repeated."),
    "header": (bool, "Whether a CSV or TSV file has a header. Default: detected."),
    "decimal": (str, "The decimal separator of ambiguous cells such as 1,234: . or ,"),
    "day_first": (bool, "Whether an ambiguous date such as 01/02/2024 starts with the day."),
    "labels": (bool, "Whether to read labels. Default: yes."),
    "size": (int, "For pixels: resize images to this height and width."),
    "channels": (int, "For pixels: convert to 1, 3 or 4 channels. For a model, 3 drops a band."),
    "frames": (str, "Of multi-page images: first, or all as separate rows."),
    "resize": (str, "For Inception: pytorch-fid (default) or clean."),
    "weights": (Path, "For Inception: a local weights file."),
    "value_range": (tuple[float, float], "LOW HIGH of images not in uint8 or 0..1."),
    "value_range_of": (list[str], "PATH=LOW,HIGH: the range of one input. May be repeated."),
    "sample_rate": (int, "Of audio stored as arrays."),
    "precision": (str, "float32 (default), bfloat16 or float16."),
    "batch_size": (int, "Items per call of the model."),
    "workers": (int, "Processes that decode files."),
    "seed": (int, "The seed of all random numbers. Default: 0."),
    "cache": (bool, "Whether to use the cache. Default: yes."),
    "device": (str, "Default: cuda if it is available."),
}
FUNCTION_OPTIONS: OptionTable = {
    "encoder": (
        str,
        "pixels, inception, inception-fid, timm:NAME, hf:NAME or glove:PATH. "
        "Default: chosen by the type of data.",
    ),
    "samples": (int, "Use at most this many rows of each dataset. Default: all; for rank, 1000."),
    "floor": (bool, "Whether to show the floor for small or unequal datasets. Default: yes."),
    "checkpoint": (Path, "A directory for finished pairs. Default: the cache."),
    "correct": (bool, "Whether to correct for sample size. Default: yes."),
    "repeats": (int, "The number of times that samples are drawn. Default: 8."),
    "outliers": (int, "The number of highest-cost rows to keep per dataset. Default: 12."),
    "permutations": (int, "The number of permutations for each p-value. Default: 99."),
}
SCALING_OPTIONS: OptionTable = {
    "feature_scaling": (
        str,
        "standard, none, or auto (default), which standardizes tables of separate measurements.",
    ),
}
_SOLVER_OPTIONS: OptionTable = {
    "rtol": (float, "The solver's maximum relative gap between the bounds. Default: 0.001."),
    "epsilon": (float, "Use debiased Sinkhorn with this epsilon as the solver."),
}


def list_metric_options() -> OptionTable:
    options = {}
    for metric in METRICS:
        for name, annotation in metric.option_types.items():
            if get_origin(annotation) is Annotated:
                option_type, description = get_args(annotation)
                metric_names = ", ".join(find_metrics_with_option(name))
                options[name] = option_type, f"{description} For {metric_names}."
    return options | _SOLVER_OPTIONS


def check_metric_names(names: Any) -> Any:
    """Make an unknown ``--metric`` a usage error."""
    try:
        for name in [names] if isinstance(names, str) else names or ():
            get_metric(name)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    return names


def wrap_command(command: Callable[..., Report], table: OptionTable) -> Callable[..., None]:
    """Return a function for Typer that runs ``command`` and prints its report.

    Its signature has ``--json`` and the options of ``table`` in place of ``**options``. The command
    receives those that were given, and torchrun's process group as ``group``.
    """
    *parameters, _ = inspect.signature(command).parameters.values()
    create_parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters.append(create_parameter("as_json", default=False, annotation=Json))
    for name, (option_type, description) in table.items():
        # Typer would name a one-letter option with one dash.
        option = Option(*([f"--{name}"] if len(name) == 1 else []), help=description)
        annotation = Annotated[option_type | None, option]  # type: ignore[valid-type]
        parameters.append(create_parameter(name, default=None, annotation=annotation))

    @functools.wraps(command)
    def run_command(as_json: bool, **arguments: Any) -> None:
        options = {name: value for name in table if (value := arguments.pop(name)) is not None}
        with start_computation(options.get("device")) as group:
            report = command(**arguments, **_convert_options(options), group=group)
        print_result(*report, as_json)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {each.name: each.annotation for each in parameters}
    return run_command


def _convert_options(options: dict[str, Any]) -> dict[str, Any]:
    """Replace the options that the library expresses differently."""
    if not options.pop("labels", True):
        options["label_column"] = False
    if entries := options.pop("value_range_of", None):
        if "value_range" in options:
            raise BadParameter("pass either --value-range or --value-range-of")
        options["value_range"] = dict(map(_parse_input_range, entries))
    if solver_options := {name: options.pop(name) for name in _SOLVER_OPTIONS if name in options}:
        from otdist._transport.entropic import Sinkhorn
        from otdist._transport.exact import Certified

        solver_type = Sinkhorn if "epsilon" in solver_options else Certified
        options["solver"] = solver_type(**solver_options)
    return options


def _parse_input_range(entry: str) -> tuple[str, tuple[float, float]]:
    path, _, bounds = entry.rpartition("=")
    try:
        low, high = map(float, bounds.split(","))
    except ValueError:
        raise BadParameter(f"--value-range-of must be PATH=LOW,HIGH, not {entry!r}") from None
    return path, (low, high)


def name_paths(paths: Sequence[Path]) -> dict[str, Path]:
    """Key each path by its file name, or by the full path if the file names are not unique."""
    for names in ([path.name for path in paths], list(map(str, paths))):
        if len(set(names)) == len(names) and all(names):
            return dict(zip(names, paths, strict=True))
    raise ValueError("the same dataset is given twice")
