"""Which cores the processes run on, and the advice about kernels."""

import json
import textwrap

import pytest

from phys2real.commands.main import main
from phys2real.hardware import realtime
from phys2real.sim.devices import CudaProblem


@pytest.mark.parametrize("has_driver", [False, True])
def test_the_advice_to_boot_a_real_time_kernel_says_what_that_does_to_nvidias_driver(monkeypatch, tmp_path, has_driver):
    monkeypatch.setattr(realtime, "has_realtime_kernel", lambda: False)
    monkeypatch.setattr(realtime, "NVIDIA_DRIVER", tmp_path if has_driver else tmp_path / "absent")
    assert ("NVIDIA's driver does not support" in realtime.realtime_problem()) == has_driver


@pytest.mark.slow
def test_on_a_real_time_kernel_doctor_does_not_advise_installing_nvidias_driver(monkeypatch, capfd):
    monkeypatch.setattr("platform.version", lambda: "#1 SMP PREEMPT_RT")
    monkeypatch.setattr("phys2real.commands.doctor.PACKAGES", {})
    no_driver = CudaProblem("no NVIDIA GPU answers", "install NVIDIA's driver", has_gpu=False)
    monkeypatch.setattr("phys2real.sim.devices.cuda_problem", lambda: no_driver)
    main(["doctor", "--json"])
    remedies = {check["name"]: check["remedy"] for check in json.loads(capfd.readouterr().out)["checks"]}
    assert "boot an ordinary one" in remedies["CUDA"]


def test_the_arms_process_inherits_the_control_core_and_the_policys_leaves_it(program, tmp_path):
    source = """
        import contextlib, os

        cores = [0, 1, 2, 3]
        os.sched_getaffinity = lambda process: set(cores)
        os.sched_setaffinity = lambda process, chosen: cores.__setitem__(slice(None), chosen)

        from phys2real.hardware import arm_client

        @contextlib.contextmanager
        def child(module, *pipes):
            print("arm", cores)
            pipes[0].close()
            yield None

        arm_client.child = child
        with arm_client.start_arm():
            print("policy", cores)
        print("afterwards", cores)
    """
    printed = program("python", "-c", textwrap.dedent(source), cwd=tmp_path).stdout
    assert printed.splitlines() == ["arm [0, 1, 2, 3]", "policy [0, 1, 2]", "afterwards [0, 1, 2, 3]"]
