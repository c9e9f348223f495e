"""The command line."""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import tremula
from tremula import environment
from tremula.command import launcher
from tremula.core import devices
from tremula.errors import Error
from tremula.machine import describe_machine


def _info() -> None:
    cache = environment.cache_directory()
    size = sum(file.stat().st_size for file in Path(cache).glob("*") if file.is_file())
    facts = {"Tremula": tremula.__version__} | describe_machine()
    gpus = [f"cuda ({gpu.device_kind})" for gpu in devices.usable_gpus()]
    facts["Devices"] = ", ".join([*gpus, "cpu, as any number of virtual IPUs"])
    facts["Code cache"] = f"{cache} ({size / 1e6:.1f} MB)"
    for name, value in facts.items():
        print(f"{name:12} {value}")


def _profile(run: Callable[[], None], directory: Path) -> None:
    from tremula.report import watch

    watch.forced_directory = str(directory.resolve())
    try:
        run()
    finally:
        pages = watch.pages() or ["No profile: the script called no compiled model"]
        print(*pages, sep="\n", file=sys.stderr)


def _export(archive: Path, output: Path) -> None:
    from poptorch._exports import to_stablehlo  # it imports PyTorch, which takes seconds

    try:
        output.write_text(to_stablehlo(archive))
    except (Error, OSError) as error:
        sys.exit(getattr(error, "message", str(error)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="tremula")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script: compiled, or with more of Graphcore's SDK")
    profile = commands.add_parser("profile", help="run a script, and write a page on its speed")
    profile.add_argument(
        "-o", "--output", type=Path, default="profile", metavar="DIR", help="default: %(default)s"
    )
    for command in (run, profile):
        command.add_argument(
            "--compile", action="store_true", help="find its PyTorch steps, and compile them"
        )
        command.add_argument(
            "-m", action="store_true", dest="is_module", help="run a module by name"
        )
        command.add_argument("script")
        command.add_argument("arguments", nargs=argparse.REMAINDER)
    export = commands.add_parser("export", help="write an exported model's program for other tools")
    export.add_argument("--stablehlo", action="store_true", required=True, help="as StableHLO text")
    export.add_argument("archive", type=Path, help="an export; one of format 1 is unpickled")
    export.add_argument("-o", "--output", type=Path, help="default: the archive's name, with .mlir")
    commands.add_parser("info", help="show what Tremula finds on this machine")
    args = parser.parse_args()
    if args.command == "info":
        try:
            return _info()
        except ValueError as error:
            sys.exit(str(error))
    if args.command == "export":
        return _export(args.archive, args.output or args.archive.with_suffix(".mlir"))
    if not args.is_module and not Path(args.script).is_file():
        commands.choices[args.command].error(f"there is no file {args.script}")
    start = functools.partial(
        launcher.run, args.script, args.arguments, args.is_module, args.compile
    )
    return _profile(start, args.output) if args.command == "profile" else start()
