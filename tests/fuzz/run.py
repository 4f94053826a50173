"""Fuzz the parsers with atheris (`pip install atheris`), one target after another.

    python -m tests.fuzz.run --seconds 600 [tar | jsonl | index | state | batches]

A finding is saved under build/fuzz/. Mend it, and add its case to tests/fuzz/test_findings.py.
"""

import argparse
import subprocess
import sys
from pathlib import Path

TARGETS = ("tar", "jsonl", "index", "state", "batches")
HANG_SECONDS = 20


def fuzz(target: str, seconds: int, folder: Path) -> None:
    import atheris

    with atheris.instrument_imports(include=["streammix"]):
        from tests.fuzz import targets

    corpus = folder / target
    corpus.mkdir(parents=True, exist_ok=True)
    check, seeds = targets.TARGETS[target]
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = {
        "max_total_time": seconds,
        "timeout": HANG_SECONDS,
        "rss_limit_mb": 2000,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    atheris.Setup([sys.argv[0], str(corpus), *(f"-{name}={value}" for name, value in flags.items())], check)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--folder", type=Path, default="build/fuzz", help="for the corpora and findings")
    args = parser.parse_args()
    if args.target:
        return fuzz(args.target, args.seconds, args.folder)
    # libFuzzer ends its process, so each target gets its own.
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
    if failed := [target for target in TARGETS if subprocess.run([*command, target]).returncode]:
        sys.exit(f"Findings in {', '.join(failed)}: see {args.folder}.")


if __name__ == "__main__":
    main()
