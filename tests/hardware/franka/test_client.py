from contextlib import contextmanager

from phys2real.hardware.arm_client import start_arm


def test_the_arms_process_inherits_the_control_core_and_the_policys_leaves_it(monkeypatch):
    cores = [0, 1, 2, 3]
    inherited = []

    @contextmanager
    def child(module, *pipes):
        inherited.extend(cores)
        yield None

    def set_affinity(process, chosen):
        cores[:] = chosen

    monkeypatch.setattr("phys2real.hardware.realtime._CORES", [0, 1, 2, 3])
    monkeypatch.setattr("phys2real.hardware.arm_client.child", child)
    monkeypatch.setattr("os.sched_setaffinity", set_affinity)
    with start_arm():
        assert (inherited, cores) == ([0, 1, 2, 3], [0, 1, 2])
    assert cores == [0, 1, 2, 3]
