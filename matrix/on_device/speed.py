"""What a public recipe costs on stock, with the fixes, and with the speed-ups too."""

from typing import Any

from vlfix._lab.verdicts import OK


def of_a_recipe(name: str) -> dict[str, Any]:
    from matrix.benchmarks.sharing import three_ways

    what, figures = three_ways(name)
    parts = [f"{side} {own['seconds']:.2f} s, {own['bytes'] / 2**30:.3g} GiB" for side, own in figures.items()]
    return {"verdict": OK, "detail": f"{what}: {'; '.join(parts)}", "figures": figures}
