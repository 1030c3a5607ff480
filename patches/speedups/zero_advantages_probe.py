from vlfix._lab.case import Case
from vlfix._lab.repeated_work import cases_for


def cases() -> list[Case]:
    return cases_for("tied rows")
