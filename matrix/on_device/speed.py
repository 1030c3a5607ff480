"""What a public recipe costs on stock, with the fixes, and with the speed-ups too."""

from vlfix._lab.verdicts import RIGHT

from ..cells import PATCHED, Cell, Stopwatch


def of_a_recipe(name: str) -> list[Cell]:
    from matrix.benchmarks.sharing import three_ways

    watch = Stopwatch()
    what, figures = three_ways(name)
    parts = [f"{side} {own['seconds']:.2f} s, {own['bytes'] / 2**30:.3g} GiB" for side, own in figures.items()]
    return [Cell("", PATCHED, RIGHT, f"{what}: {'; '.join(parts)}", figures, watch.lap())]
