"""The `tremula` command."""

import argparse
from pathlib import Path

from tremula import launcher


def main() -> None:
    parser = argparse.ArgumentParser(prog="tremula")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", help="run a script that needs more of Graphcore's SDK", description=launcher.__doc__
    )
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.script.is_file():
        run.error(f"there is no file {args.script}")
    launcher.run(args.script, args.arguments)


if __name__ == "__main__":
    main()
