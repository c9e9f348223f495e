"""Runs a command as one job of several processes, on this host or on several."""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from tremula import environment

# They set up Graphcore's hardware, Open MPI or logging.
_IGNORED = (
    *("--vipu-server-host", "--vipu-server-port", "--vipu-server-timeout", "--vipu-partition"),
    *("--vipu-cluster", "--vipu-allocation", "--update-partition", "--reset-partition"),
    *("--remove-partition", "--num-ilds", "--sync-type", "--numa-aware", "--process-placement"),
    *("--print-topology", "--host-subnet", "--mpi-global-args", "--mpi-local-args"),
    *("--offline-mode", "--executable-cache-path"),
)
_SSH_FAILED = 255
_LAST_WORDS_SECONDS = 5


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
    try:
        args.timeout = environment.job_timeout()
    except ValueError as error:
        parser.error(str(error))
    return args


def _wait(processes: list[subprocess.Popen[bytes]], patience: Callable[[int], float]) -> int:
    """After a failure, the others get `patience(status)` seconds to raise their error and save."""
    failure, deadline = 0, float("inf")
    try:
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in processes]
            if not failure and (failure := next(filter(None, statuses), 0)):
                deadline = time.monotonic() + (seconds := patience(failure))
                message = (
                    f"A process has ended with status {failure}. Others have {seconds} s to end."
                )
                print(f"poprun: {message}", file=sys.stderr, flush=True)
            if None not in statuses:
                break
            time.sleep(0.05)
    except KeyboardInterrupt:  # a terminal has sent it to all of them
        failure = signal.SIGINT
        _give_time(processes)
    finally:
        for stop in (subprocess.Popen.terminate, subprocess.Popen.kill):
            for process in processes:
                stop(process)
            _give_time(processes)
    return int(bool(failure))


def _give_time(processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _LAST_WORDS_SECONDS
    while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
        time.sleep(0.05)


def _meet_on_loopback() -> tuple[Any, dict[str, str]]:
    """The store at which the processes meet, and their variables. PyTorch's own would listen on
    every interface."""
    from torch.distributed import TCPStore

    server = socket.create_server(("127.0.0.1", 0))
    host, port = server.getsockname()
    store = TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )
    variables = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    return store, variables | {"TORCHELASTIC_USE_AGENT_STORE": "True"}


def _start_here(args: argparse.Namespace) -> int:
    """With the variables that torchrun sets, but that would end the others at once if one fails."""
    here, index = args.num_instances // len(args.hosts), args.host_index or 0
    store, shared = None, {"MASTER_ADDR": args.hosts[0], "MASTER_PORT": str(args.port)}
    if len(args.hosts) == 1:
        store, shared = _meet_on_loopback()
    shared |= {
        "POPDIST_NUM_TOTAL_REPLICAS": str(args.num_replicas),
        "POPDIST_NUM_IPUS_PER_REPLICA": str(args.ipus_per_replica),
        "WORLD_SIZE": str(args.num_instances),
        "LOCAL_WORLD_SIZE": str(here),
        "GROUP_RANK": str(index),
        "TORCHELASTIC_RUN_ID": "poprun",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    if here > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Over ssh, no virtual environment is active.
    if args.host_index is not None:
        os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    processes = []
    for local, rank in enumerate(range(index * here, (index + 1) * here)):
        own = {"RANK": str(rank), "LOCAL_RANK": str(local)}
        output = None if args.only_output_from_instance in (None, rank) else subprocess.DEVNULL
        processes.append(
            subprocess.Popen(args.command, env=os.environ | shared | own, stdout=output)
        )

    def patience(_: int) -> float:
        # Each leaves its address in the store. Before they have met, there is nothing to save.
        have_met = store is None or store.num_keys() > here
        return args.timeout + _LAST_WORDS_SECONDS if have_met else _LAST_WORDS_SECONDS

    return _wait(processes, patience)


def _start_by_ssh(args: argparse.Namespace) -> int:
    """The hosts have this folder and this Python at the same paths."""
    prefixes = "TREMULA_", "POPTORCH_", "GLOO_SOCKET_IFNAME"
    variables = [
        f"{name}={value}" for name, value in os.environ.items() if name.startswith(prefixes)
    ]
    processes = []
    for index, host in enumerate(args.hosts):
        command = [sys.executable, "-m", "popdist.poprun", f"--host-index={index}", *sys.argv[1:]]
        remote = (
            f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(['env', *variables, *command])}"
        )
        # With a terminal, the far side ends when ssh does.
        processes.append(
            subprocess.Popen(["ssh", "-tt", "--", host, remote], stdin=subprocess.DEVNULL)
        )
    return _wait(
        processes, lambda status: _LAST_WORDS_SECONDS + args.timeout * (status != _SSH_FAILED)
    )


def main() -> None:
    args = _arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    by_ssh = len(args.hosts) > 1 and args.host_index is None
    try:
        sys.exit(_start_by_ssh(args) if by_ssh else _start_here(args))
    except OSError as error:
        sys.exit(f"poprun: cannot start {error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
