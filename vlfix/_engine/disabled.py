"""Why a speed-up or a fix has left some call as it was, for `status` to say."""

from vlfix._engine.messages import announce

reasons: dict[str, list[str]] = {}


def disable(fault_id: str, reason: str) -> None:
    is_news = not any(reason in known for known in reasons.values())
    if reason not in reasons.setdefault(fault_id, []):
        reasons[fault_id].append(reason)
    if is_news:  # one cause may disable several parts
        announce(f"{fault_id} is disabled here: {reason}. vlfix.status() names any other part that is.")
