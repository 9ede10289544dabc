"""The keys under which stages are kept. If one changes, every user's kept scans are made again."""

from phys2real.objects.scan.fitting import Budget
from phys2real.objects.scan.masks import Hint
from phys2real.objects.scan.stages import Stages


def test_stages_have_the_keys_that_the_release_gave_them(tmp_path):
    stages = Stages(tmp_path, on_kept=print)
    hint = Hint(point=(10.0, 20.0), box=None)
    budget = Budget(steps=2000, edge=480, gaussians=30_000)
    assert stages.result("masks", ("cameras-0", hint, "sam"), lambda out: None).name == "masks-c3e56aa248"
    assert stages.result("splat", ("hull-0", budget, 0), lambda out: None).name == "splat-57bdc08fb1"
