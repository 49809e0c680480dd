"""The command line. Each command imports its work when it runs, so that `--help` answers at once."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.arguments import check_in_outline, file_and_overrides, require_readable
from fedsim.cli.exits import exit_status
from fedsim.errors import BadInput
from fedsim.own_process import first_import_of_torch
from fedsim.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
FileAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE] [KEY=VALUE]...", help="A YAML file, and settings to change: partition.alpha=0.5"),
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedsim {__version__}")
        raise typer.Exit


@app.callback()
def fedsim(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Simulate heterogeneous federated learning on Ray. `fedsim run` alone runs a demo."""


@app.command()
def run(
    arguments: FileAndOverrides = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder, s3://... or gs://...; by default a new one in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on if DIR already holds this experiment.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and print the settings; train nothing.")] = False,
) -> None:
    """Run one experiment; with no file, the demo."""
    with exit_status():
        settings = check_in_outline(arguments or [])
        from fedsim.cli.starting import early_start

        with early_start(None if dry_run else settings, out):
            from fedsim.cli import running

            running.run(arguments or [], out, resume=resume, dry_run=dry_run)


@app.command()
def resume(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A run's folder or address.")],
    overrides: Overrides = None,
) -> None:
    """Go on from a run's last checkpoint.

    Only rounds, stop, track and the engine's keys that leave results alone may change.
    """
    with exit_status():
        with first_import_of_torch():
            from fedsim.cli import running

        running.resume(folder, overrides or [])


@app.command()
def submit(
    address: Annotated[str, typer.Option(metavar="URL", help="The cluster's job server: http://HEAD:8265")],
    out: Annotated[
        str, typer.Option(metavar="DIR", help="An absolute path on the cluster's head, or a store's address.")
    ],
    arguments: FileAndOverrides = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once the job is submitted.")] = False,
) -> None:
    """Run an experiment or a sweep as a Ray job. Submitting it again goes on where it was."""
    with exit_status():
        require_readable(file_and_overrides(arguments or [])[0])
        with first_import_of_torch():
            from fedsim.cli import submitting

        sys.exit(submitting.submit(arguments or [], address, out, wait=not no_wait))


@app.command()
def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A base experiment, a grid and seeds.")],
    overrides: Overrides = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder or an address; by default runs/FILE.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the cells; train nothing.")] = False,
) -> None:
    """Run a grid of experiments and seeds. Running it again skips what is finished, and resumes the rest."""
    with exit_status():
        require_readable(file)
        with first_import_of_torch():
            from fedsim.cli import sweeping

        sweeping.sweep(file, overrides or [], out or f"runs/{file.stem}", dry_run=dry_run)


@app.command()
def status(place: Annotated[str, typer.Argument(metavar="DIR", help="A sweep's folder. It is only read.")]) -> None:
    """Show a sweep's progress and time left."""
    with exit_status():
        from fedsim.records.remote.folders import readable_folder
        from fedsim.studies.status import status_lines

        with readable_folder(place) as folder:
            print(*status_lines(folder), sep="\n")


@app.command()
def report(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Runs, sweeps, or folders of them.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The report's folder or address.")],
    baseline: Annotated[str | None, typer.Option(metavar="METHOD", help="Pair the others with this one.")] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="SECTION", help="Whose choices are the rows, such as defence.")
    ] = None,
    target: Annotated[
        list[float] | None,
        typer.Option(metavar="VALUE", help="Of the main metric, as in 0.8: what it took to get there. May repeat."),
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=TEXT", help="What to call a method or setting. May repeat.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Pair methods whatever their value of it. May repeat.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A column of the main table. May repeat.")
    ] = None,
    width: Annotated[str | None, typer.Option(metavar="page|column", help="Of the figures.")] = None,
) -> None:
    """Make tables and figures from finished or running runs."""
    with exit_status():
        with first_import_of_torch():
            from fedsim.cli import reporting

        reporting.report(
            folders,
            out,
            baseline=baseline,
            targets=target or [],
            labels=label or [],
            ignore=ignore or [],
            metrics=metric or [],
            width=width,
            compare=compare,
        )


@app.command()
def inspect(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")], arguments: FileAndOverrides = None
) -> None:
    """Draw and tabulate what each client holds; train nothing."""
    with exit_status():
        check_in_outline(arguments or [])
        with first_import_of_torch():
            from fedsim.cli import inspecting

        inspecting.inspect(arguments or [], out)


@app.command()
def leak(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder. It is only read.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="New paths of moved data or plug-ins."),
    ] = None,
    client: Annotated[int, typer.Option(metavar="ID", min=0, help="Whose upload is attacked.")] = 0,
    samples: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="It trains on at most so many.")] = 1,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=100_000, help="Its local steps; by default one pass.")
    ] = None,
    iterations: Annotated[
        int, typer.Option(metavar="N", min=0, max=1_000_000, help="Of the search for images; 0 leaves it out.")
    ] = 1000,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to write; by default runs/leak-NAME-ID.")
    ] = None,
) -> None:
    """Show what a curious server could learn from one client's upload."""
    with exit_status():
        with first_import_of_torch():
            from fedsim.cli import auditing

        folder = folder.expanduser()
        out = out.expanduser() if out else Path("runs", f"leak-{folder.resolve().name}-{client}")
        auditing.leak(folder, overrides or [], out, client=client, samples=samples, steps=steps, iterations=iterations)


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder. It is only read.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write, new or empty.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="New paths of a moved model, data or plug-ins.")
    ] = None,
    merged: Annotated[bool, typer.Option("--merged", help="The whole model, and not only its adapter.")] = False,
    best: Annotated[bool, typer.Option("--best", help="The model that eval.keep_best kept.")] = False,
    client: Annotated[int | None, typer.Option(metavar="ID", min=0, help="This client's own model.")] = None,
) -> None:
    """Write a run's pretrained model as peft, transformers or timm load it."""
    with exit_status():
        with first_import_of_torch():
            from fedsim.export import export

        code = export(folder.expanduser(), overrides or [], out.expanduser(), merged=merged, best=best, client=client)
        print(f"Wrote {out}. This loads it:\n{code}")


@app.command("list")
def list_(
    kind: Annotated[
        str | None, typer.Argument(metavar="[KIND]", help="Such as algorithms, tasks, metrics, data or settings.")
    ] = None,
) -> None:
    """List what can be chosen, with its options."""
    with exit_status():
        from fedsim.cli import listing

        listing.show(kind)


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder. No file in it is overwritten.")],
    kind: Annotated[
        str,
        typer.Option(
            "--kind",
            metavar="KIND",
            help="Of the plug-in: algorithm, model, data, task, metric, partition, schedule, selection, compression, "
            "attack, defence or privacy.",
        ),
    ] = "algorithm",
) -> None:
    """Write a small project to start from: an experiment, a sweep, and a plug-in with its test."""
    with exit_status():
        from fedsim.cli import projects

        projects.new(folder.expanduser(), kind)


@app.command()
def schema(
    of: Annotated[str, typer.Argument(metavar="[experiment|sweep]", help="The kind of file.")] = "experiment",
) -> None:
    """Print the JSON Schema of a settings file, for completion in editors."""
    with exit_status():
        from fedsim.cli.schemas import SCHEMAS

        if of not in SCHEMAS:
            raise BadInput(f"'{of}' has no schema. Choose from: {', '.join(SCHEMAS)}.")
        print(json.dumps(SCHEMAS[of]()))


def main() -> None:
    """Run the command line, with SIGINT and SIGTERM both raising `KeyboardInterrupt`."""
    # A scheduler's SIGTERM stops a run as Ctrl-C does. A shell's `&` would otherwise leave SIGINT ignored.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _interrupt)
    sys.exit(app(prog_name="fedsim"))


def _interrupt(*_: object) -> None:
    # A second signal must not cut short the clean-up of the first.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)
    raise KeyboardInterrupt
