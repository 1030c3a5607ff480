"""The words for a result, in `doctor`, the matrix and the census."""

OK, RIGHT = "ok", "right"  # of a probe, and of a whole step
REFUSED, CRASH, WRONG, NOT_RUN = "refused", "crash", "silently wrong", "not run"
BAD = (CRASH, WRONG)
BEST_TO_WORST = (NOT_RUN, OK, RIGHT, REFUSED, CRASH, WRONG)
