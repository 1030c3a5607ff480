import vlfix
from vlfix import _doctor, _registry


def pytest_generate_tests(metafunc):
    present = [fault.id for fault in vlfix.status() if fault.state != "not needed"]
    chosen = metafunc.config.getoption("fault") or present
    metafunc.parametrize("fault", [f for f in _registry.faults() if f.id in chosen], ids=lambda fault: fault.id)


def test_the_probe_fails_on_stock_and_passes_patched(fault):
    with _doctor.test_bench():
        (finding,) = _doctor.examine([fault], lambda *_: None)
    assert any(outcome.is_bad for outcome in finding.stock.values())
    assert {name: outcome for name, outcome in finding.patched.items() if outcome.is_bad} == {}
