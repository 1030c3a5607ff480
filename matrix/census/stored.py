"""The census's steps on rows as people store them. The forms take turns at the stores."""

import itertools

from vlfix._lab.steps.stored import FORMS, NOT_FOR_JSON, STORES
from vlfix._lab.training import has_trl

_STORES = [store for store in STORES if store != "stream" or has_trl(">=1.20")]  # GRPO refuses streams before that
STORED_CASES = {
    f"{form}, {store}": (form, store)
    for form, store in zip(FORMS, itertools.cycle(_STORES))
    if (store != "json" or form not in NOT_FOR_JSON) and (form != "one path in images" or has_trl(">=0.24"))
}
