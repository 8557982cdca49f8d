"""Alternates Chairlift with other CPU engines, and prints the medians beside the limits."""

import argparse
import gc
import subprocess
import sys
from pathlib import Path

from benchmarks.cpu_table import machine
from benchmarks.cpu_table.engines import engines
from benchmarks.cpu_table.install import PEERS, ROOT, Installation
from benchmarks.cpu_table.limits import limit
from benchmarks.cpu_table.race import parse_workload
from benchmarks.cpu_table.table import Rounds, markdown
from benchmarks.server import SMOL
from chairlift.bench.errors import BenchError
from chairlift.bench.workload import WORKLOADS
from chairlift.errors import StartupError
from chairlift.model_files import ModelFiles
from gpu_worker.models.config import parse_config

PRECISIONS = ["default", "int8"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("cpu-table", description=__doc__)
    add = parser.add_argument
    add("--model", default=SMOL, help="a hub id or a folder")
    custom = "or COUNT/AT_ONCE/PROMPT/OUTPUT[/PREFIX], with lengths as in `chairlift bench`"
    add("--workloads", nargs="+", default=[*WORKLOADS], help=f"{', '.join(WORKLOADS)}, {custom}")
    add("--peers", nargs="*", choices=PEERS, default=["openvino"], help="default: openvino")
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--rounds", type=int, default=3)
    add("--peers-folder", type=Path, default=ROOT / "build/peers", help="default: build/peers")
    add("--limits-only", action="store_true", help="install and run no engine")
    add("--bandwidth", type=float, help="GB/s from memory, in place of a measurement")
    add("--rate", type=float, help=f"GFLOP/s in {machine.DTYPE}, in place of a measurement")
    add("--int8-rate", type=float, help="GOP/s in int8, in place of a measurement")
    args = parser.parse_args()
    for name in ("rounds", "bandwidth", "rate", "int8_rate"):
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    # A second run of the same prompts would find them cached.
    args.workloads = list(dict.fromkeys(args.workloads))
    for name in args.workloads:
        try:
            parse_workload(name)
        except ValueError as error:
            parser.error(f"workload {name!r}: {error}")
    return args


def alternate(args: argparse.Namespace) -> dict[str, Rounds]:
    installed = Installation(args.peers_folder, args.model)
    field = {each: list(engines(installed, args.peers, each)) for each in args.precisions}
    rounds: dict[str, Rounds] = {precision: {} for precision in field}
    gc.freeze()  # This process sends the load, and must not stop to scan torch's objects.
    for number in range(1, args.rounds + 1):
        for precision, entrants in field.items():
            for engine in entrants:
                speeds = engine.run(args.workloads)
                rounds[precision].setdefault(engine.name, []).append(speeds)
                figures = ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items())
                print(f"Round {number}, {engine.name}, {precision}: {figures}", file=sys.stderr)
    return rounds


def main() -> None:
    args = parse_arguments()
    config = parse_config(ModelFiles.locate(args.model).read_json("config.json"))
    rates = machine.measure_rates(args.bandwidth, args.rate, args.int8_rate)
    limits = {
        precision: {
            name: limit(config, parse_workload(name), rates, precision == "int8")
            for name in args.workloads
        }
        for precision in args.precisions
    }
    rounds = {} if args.limits_only else alternate(args)
    method = f" Medians of {args.rounds}, in alternation." if rounds else ""
    print(f"{args.model} on {machine.describe(rates)}.{method}\n")
    print(markdown(args.workloads, limits, rounds))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, StartupError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cpu-table: {error}")
