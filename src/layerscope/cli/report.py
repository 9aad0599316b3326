"""`layerscope report`: a run folder as one HTML file."""

import argparse
from pathlib import Path
from typing import Any

from layerscope.report import write_report


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "--attempt",
        type=int,
        metavar="N",
        help="the run as it was before a restart, counting from 1 (default: the latest)",
    )


def add_parser(subparsers: Any) -> None:
    summary = "write a run's report as one HTML file"
    parser = subparsers.add_parser("report", help=summary, description=summary)
    add_run_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: RUN/report.html")
    parser.add_argument(
        "--figures", type=Path, metavar="DIR", help="also save the plots there as PNG files"
    )
    parser.add_argument(
        "--tensors",
        nargs="*",
        metavar="GLOB",
        help="with --figures, the tensors that get a figure of their own (default: all)",
    )
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> None:
    path = write_report(
        arguments.run,
        arguments.out,
        attempt=arguments.attempt,
        figures=arguments.figures,
        tensors=arguments.tensors,
    )
    print(path)
