"""Why a speed-up or a fix has left some call as it was, for `status` to say."""

from vlfix._engine.messages import announce

reasons: dict[str, list[str]] = {}


def disable(fault_id: str, reason: str) -> None:
    if reason not in reasons.setdefault(fault_id, []):
        reasons[fault_id].append(reason)
        announce(f"{fault_id} is disabled here: {reason}")
