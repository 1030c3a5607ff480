"""`python -m matrix.runs`, inside a stack's environment. `make runs` builds that, and calls this."""

import argparse
import collections
import dataclasses
import itertools
import json
import os
import statistics
import sys
from pathlib import Path

from vlfix._engine.stack import detect
from vlfix._lab.verdicts import HANG

from .. import provenance
from . import drawing
from .settings import Run


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m matrix.runs")
    parser.add_argument(
        "settings", nargs="*", help="such as ranks=fsdp2: the one run with these, or with --count that many"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="how many runs to draw; by default, enough to cover everything")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1)
    parser.add_argument("--stock", action="store_true", help="judge the libraries without vlfix")
    parser.add_argument("--no-shrinking", action="store_true", help="print a failing run as it was drawn")
    parser.add_argument("--log", type=Path, help="keep the verdicts in this file, and go on from those of this code")
    return parser.parse_args()


def _chosen(options: argparse.Namespace) -> list[Run]:
    if options.settings and options.count:
        Run.parse(options.settings)
        pinned = dict(word.split("=") for word in options.settings)
        return list(itertools.islice(drawing.draw_with(pinned, options.seed), options.count))
    if options.settings:
        return [Run.parse(options.settings)]
    return list(
        itertools.islice(drawing.draw(options.seed), options.count) if options.count else drawing.cover(options.seed)
    )


def main() -> int:
    options = _options()
    runs = _chosen(options)
    from . import judge, many

    many.warm_up()
    judging, versions = judge.on_stock if options.stock else judge.judge, detect()
    source = {"code": provenance.fingerprint(), "stack": f"{versions['transformers']}+{versions['trl']}"}
    source["side"] = "stock" if options.stock else "patched"
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    kept = {line["run"]: line["verdict"] for line in map(json.loads, lines) if line["source"] == source}
    found = {run: judge.Verdict(**kept[str(run)]) for run in runs if str(run) in kept}
    for run, verdict in many.verdicts([run for run in runs if run not in found], options.jobs, judging):
        found[run] = verdict
        print(f"[{len(found)}/{len(runs)}] {verdict.kind}: {run}", file=sys.stderr, flush=True)
        if options.log:
            with options.log.open("a") as file:
                print(
                    json.dumps({"source": source, "run": str(run), "verdict": dataclasses.asdict(verdict)}), file=file
                )
    failures = [(run, verdict) for run, verdict in found.items() if verdict.kind not in judge.PASSES]
    for run, verdict in sorted(failures, key=lambda pair: pair[1].kind != HANG):
        print(many.report(run, verdict, judging, shrinks=not options.no_shrinking and len(runs) > 1), flush=True)
    kinds = collections.Counter(verdict.kind for verdict in found.values())
    print(f"{len(found)} runs on {source['stack']}: {', '.join(f'{n} {kind}' for kind, n in kinds.most_common())}.")
    if stock := collections.Counter(verdict.stock for verdict in found.values() if verdict.stock):
        print(
            f"{stock.total()} were also taken on stock: {', '.join(f'{n} {kind}' for kind, n in stock.most_common())}."
        )
    print(f"The median run took {statistics.median(each.seconds for each in found.values()):.1f} s, with its judge.")
    if not options.settings:
        total = len(drawing.combinations())
        print(f"They cover {total - len(drawing.uncovered(runs))} of {total} pairs and triples.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
