"""How the commands end."""

import argparse
import json
import sys

from vlfix._engine.stack import version_of

HEALTHY, STILL_WRONG, CANNOT_RUN = 0, 1, 2


def lacks_libraries(purpose: str, *packages: str) -> str | None:
    missing = [package for package in packages if not version_of(package)]
    return f"{purpose}. Install what that needs: pip install {' '.join(missing)}" if missing else None


def cannot_run(options: argparse.Namespace, reason: str) -> int:
    print(f"vlfix: {reason}", file=sys.stderr)
    if options.json:
        print(json.dumps({"ok": False, "error": reason}))
    return CANNOT_RUN
