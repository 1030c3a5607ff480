"""The words for a result."""

OK, RIGHT = "ok", "right"  # `vlfix doctor` says the first of a probe
REFUSED, CRASH, WRONG, NOT_RUN = "refused", "crash", "silently wrong", "not run"
HARMED, STOPPED, HANG, BOASTS = "other bits than stock", "stopped without cause", "hang", "takes undue credit"
BAD = (CRASH, WRONG, HANG)
BEST_TO_WORST = (NOT_RUN, OK, RIGHT, REFUSED, BOASTS, HARMED, STOPPED, CRASH, WRONG, HANG)
