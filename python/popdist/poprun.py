"""Runs a command as one job of several processes, on this host or on several."""

import argparse
import os
import shlex
import subprocess
import sys

# They set up Graphcore's hardware, Open MPI or logging.
_IGNORED = (
    *("--vipu-server-host", "--vipu-server-port", "--vipu-server-timeout", "--vipu-partition"),
    *("--vipu-cluster", "--vipu-allocation", "--update-partition", "--reset-partition"),
    *("--remove-partition", "--num-ilds", "--sync-type", "--numa-aware", "--process-placement"),
    *("--print-topology", "--host-subnet", "--mpi-global-args", "--mpi-local-args"),
    *("--offline-mode", "--executable-cache-path"),
)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="poprun", description=__doc__)
    parser.add_argument("--num-instances", type=_count, default=1, help="processes, on all hosts")
    parser.add_argument(
        "--num-replicas", type=_count, help="in all; by default one for each process"
    )
    parser.add_argument("--ipus-per-replica", type=_count, default=1, help="what popdist reports")
    parser.add_argument(
        "-H", "--host", default="", help="names, joined by commas; each is reached by ssh"
    )
    parser.add_argument(
        "--host-index", type=int, help="start just this host's processes, without ssh"
    )
    parser.add_argument(
        "--port", type=_count, default=29500, help="at which several hosts meet, on the first"
    )
    parser.add_argument("--only-output-from-instance", type=int, metavar="N")
    parser.add_argument("-v", "--verbose", "--vv", action="count", help=argparse.SUPPRESS)
    parser.add_argument(*_IGNORED, dest="ignored", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")
    args = parser.parse_args()
    args.hosts = args.host.split(",")
    args.num_replicas = args.num_replicas or args.num_instances
    if not args.command:
        parser.error("name a command, such as: python train.py")
    if args.num_replicas % args.num_instances:
        parser.error("--num-replicas must be a multiple of --num-instances")
    if args.num_instances % len(args.hosts):
        parser.error("--num-instances must be a multiple of the number of hosts")
    if args.host_index not in (None, *range(len(args.hosts))):
        parser.error("--host-index must be a position in --host, from 0")
    return args


def _start_here(args: argparse.Namespace) -> None:
    os.environ["POPDIST_NUM_TOTAL_REPLICAS"] = str(args.num_replicas)
    os.environ["POPDIST_NUM_IPUS_PER_REPLICA"] = str(args.ipus_per_replica)
    # Over ssh, no virtual environment is active.
    if args.host_index is not None:
        os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    here, index = args.num_instances // len(args.hosts), args.host_index or 0
    flags = [f"--nproc-per-node={here}", "--no-python"]
    if len(args.hosts) == 1:
        flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    else:
        flags += [f"--nnodes={len(args.hosts)}", f"--node-rank={index}"]
        flags += [f"--master-addr={args.hosts[0]}", f"--master-port={args.port}"]
    if args.only_output_from_instance is not None:
        quiet = [n for n in range(here) if index * here + n != args.only_output_from_instance]
        flags += ["--redirects=" + ",".join(f"{n}:1" for n in quiet)] * bool(quiet)
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *flags, *args.command])


def _start_by_ssh(args: argparse.Namespace) -> int:
    """The hosts have this folder and this Python at the same paths."""
    started = {}
    for index, host in enumerate(args.hosts):
        command = [sys.executable, "-m", "popdist.poprun", f"--host-index={index}", *sys.argv[1:]]
        remote = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(command)}"
        # With a terminal, the far side ends when ssh does.
        process = subprocess.Popen(["ssh", "-tt", "--", host, remote], stdin=subprocess.DEVNULL)
        started[process.pid] = process
    try:
        while started:
            pid, status = os.wait()
            del started[pid]
            if status:
                return 1
        return 0
    finally:
        for process in started.values():
            process.terminate()


def main() -> None:
    args = _arguments()
    if len(args.hosts) > 1 and args.host_index is None:
        sys.exit(_start_by_ssh(args))
    _start_here(args)


if __name__ == "__main__":
    main()
