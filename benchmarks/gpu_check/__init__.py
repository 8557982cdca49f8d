"""`make gpu-check`: tests and benchmarks that spend a few minutes on a GPU, and one report."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
