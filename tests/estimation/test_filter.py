import itertools

import numpy as np
import onnxruntime
import pytest
import torch

from phys2real import Belief, Beliefs, Controller, InputError
from phys2real.dynamics.kernel import push
from phys2real.estimation.belief import CONTRADICTION
from phys2real.estimation.filter import Posterior
from phys2real.estimation.likelihood import Likelihood
from phys2real.estimation.prior import read_prior
from phys2real.methods.batch import BatchController
from phys2real.runs.run import Run
from phys2real.task.settings import TaskSettings

TRIALS = 48
TRUTH = np.array([0.0, 0.061])
GOAL = TaskSettings().trial_goal
WRONG = Belief((0, -0.019), (0.005, 0.01))
RIGHT = Belief((0, 0.055), (0.005, 0.01))
WIDE = Belief((0, 0), (0.05, 0.05))


@pytest.fixture(scope="module")
def run():
    return Run.open("tblock")


@pytest.fixture(scope="module")
def trials(simulate):
    """True poses and rods (trials, steps, ...) of the case `top`."""
    episodes = simulate("vlm", episodes=TRIALS, steps=45, seed=7)
    return np.array([each.true_pose for each in episodes], float), np.array([each.rod for each in episodes], float)


def tracked(poses, noise=0.0005):
    return poses + np.random.default_rng(0).normal(size=poses.shape) * noise * (1, 1, 10)


def replay(run, poses, rods, prior):
    controller = BatchController(run, "filter")
    controller.reset(np.tile(GOAL, (len(poses), 1)), Beliefs.of(*[prior] * len(poses)))
    for step in range(poses.shape[1]):
        controller.step(poses[:, step], rods[:, step])
    return controller.beliefs


def late(poses):
    """By 200 ms, as a tracker that smooths is."""
    return tracked((poses + np.concatenate([poses[:, :1], poses[:, :-1]], axis=1)) / 2)


def dropping(poses):
    poses = tracked(poses)
    for trial, step in np.argwhere(np.random.default_rng(1).random(poses.shape[:2]) < 0.2):
        poses[trial, step] = poses[trial, max(step - 1, 0)]
    return poses


def with_outliers(poses):
    random = np.random.default_rng(1)
    is_wild = random.random((*poses.shape[:2], 1)) < 0.1
    return tracked(poses) + is_wild * random.normal(size=poses.shape) * (0.03, 0.03, 1)


def wrapped(poses):
    poses = tracked(poses)
    poses[..., 2] %= 2 * np.pi
    return poses


@pytest.mark.parametrize(
    ("spoil", "typical"),
    [
        (wrapped, 0.006),
        (lambda poses: tracked(poses, 0.003), 0.022),
        (late, 0.02),
        (dropping, 0.009),
        (with_outliers, 0.009),
    ],
    ids=["clean", "noisy", "late", "dropped frames", "outliers"],
)
def test_it_finds_the_com_and_knows_its_error(run, trials, spoil, typical):
    found = replay(run, spoil(trials[0]), trials[1], WIDE)
    errors = found.mean - TRUTH
    assert np.median(np.linalg.norm(errors, axis=1)) < typical
    assert np.mean(np.abs(errors) < 1.645 * found.sigma) > 0.8
    assert np.median(np.abs(errors) / found.sigma) > 0.25  # nor is sigma far too wide; 0.67 is exact


@pytest.mark.slow
def test_it_overrules_a_confident_wrong_prior_and_not_a_right_one(run, trials):
    wrong, right = (replay(run, tracked(trials[0]), trials[1], prior) for prior in (WRONG, RIGHT))
    assert np.mean(wrong.doubt > CONTRADICTION) > 0.8 and np.median(np.abs(wrong.mean - TRUTH)) < 0.004
    assert (
        np.mean(right.doubt > CONTRADICTION) < 0.05
        and (np.median(right.sigma, axis=0) < np.median(wrong.sigma, axis=0)).all()
    )


@pytest.mark.slow
def test_the_prior_counts_once(run, trials):
    """A Gaussian update of what the pushes alone say, by a prior that agrees with them."""
    flat, with_prior = (replay(run, tracked(trials[0]), trials[1], prior) for prior in (Belief((0, 0), (1, 1)), RIGHT))
    once = (flat.sigma**-2 + np.array(RIGHT.sigma) ** -2) ** -0.5
    assert np.median(with_prior.sigma / once) == pytest.approx(1, abs=0.15)


def test_without_contact_the_belief_neither_drifts_nor_widens(run, trials):
    controller, random = Controller(run, WRONG), np.random.default_rng(0)
    controller.reset(GOAL)

    def idle(pose):
        for angle in np.linspace(0, 1, 50):  # 20 s
            controller.step(
                pose + random.normal(0, 0.001, 3), pose[:2] + 0.16 * np.array([np.cos(angle), np.sin(angle)])
            )

    idle(trials[0][3, 0])
    assert controller.belief == WRONG and not controller.prior_is_contradicted
    controller.reset(GOAL)
    for pose, rod in zip(tracked(trials[0][3]), trials[1][3], strict=True):
        controller.step(pose, rod)
    controller.step(pose, pose[:2] + np.array([0.16, 0]))
    learned = controller.belief
    idle(pose)
    assert controller.belief == learned and abs(learned.mean[1] - TRUTH[1]) < 0.015


def test_a_controller_says_so_saves_its_belief_and_forgets_on_reset(run, trials, tmp_path, caplog):
    poses, controller = tracked(trials[0]), Controller(run, WRONG)
    controller.reset(GOAL)
    for pose, rod in zip(poses[3], trials[1][3], strict=True):
        controller.step(pose, rod)
    assert controller.prior_is_contradicted and caplog.text.count("contradict the prior") == 1
    assert np.allclose(controller.belief.mean, replay(run, poses[:9], trials[1][:9], WRONG).mean[3], atol=0.001)

    controller.save_belief(path := tmp_path / "learned.json")
    assert Controller.load("tblock", path).belief == read_prior(path) == controller.belief
    with pytest.raises(InputError, match="already exists"):
        controller.save_belief(path)
    controller.reset(GOAL)
    assert controller.belief == WRONG and not controller.prior_is_contradicted


def test_a_belief_handed_on_from_trial_to_trial_stays_honest(run, trials):
    belief, poses = WIDE, tracked(trials[0])
    for trial in range(16):
        found = replay(run, poses[[trial]], trials[1][[trial]], belief)
        belief = Belief(found.mean[0], found.sigma[0])
    assert (np.abs(belief.mean - TRUTH) < 2.5 * np.array(belief.sigma)).all() and 0.001 < max(belief.sigma) < 0.004


def test_likelihoods_share_one_network(run, monkeypatch):
    Likelihood(run.obj, 0.01).prepare()
    opened = []
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *arguments, **options: opened.append(arguments))
    Likelihood(run.obj, 0.005).prepare()
    assert opened == []


def test_a_posteriors_density_has_the_moments_of_its_summary():
    random = np.random.default_rng(0)
    weights, roots = random.dirichlet(np.ones(10)).reshape(1, 2, 5), random.normal(0, 0.3, (1, 2, 2, 2))
    posterior = Posterior(weights, random.normal(size=(1, 2, 2, 5)), roots @ roots.mT + 0.1 * np.eye(2), 1)
    points = np.stack(np.meshgrid(*[np.arange(-8, 8, 0.1)] * 2), axis=-1).reshape(-1, 2)
    mass, (mean, sigma, doubt) = posterior.density(0, points) * 0.01, posterior.summary()
    assert mass.sum() == pytest.approx(1) and doubt[0] == pytest.approx(weights[0, 1].sum())
    assert np.allclose(mass @ points, mean[0]) and np.allclose(mass @ (points - mean[0]) ** 2, sigma[0] ** 2)


def test_poses_that_come_200_ms_late_cost_little(run, trials):
    poses, rods = (torch.tensor(each).float() for each in trials)
    fixed = [torch.tensor(value).float().expand(TRIALS, *np.shape(value)) for value in (TRUTH, 0.075, 0.5)]
    scene = torch.tensor([run.obj.outline]), torch.tensor([0.01])
    pose, seen = poses[:, 0], [poses[:, 0]]
    for before, after in itertools.pairwise(rods.unbind(dim=1)):
        seen.append(push(*scene, torch.stack([before, (before + after) / 2], dim=1), pose, *fixed))
        pose = push(*scene, torch.stack([(before + after) / 2, after], dim=1), seen[-1], *fixed)
    found = replay(run, tracked(torch.stack(seen, dim=1).numpy()), trials[1], WIDE)
    errors = found.mean - TRUTH
    assert np.median(np.linalg.norm(errors, axis=1)) < 0.015 and np.mean(np.abs(errors) < 1.645 * found.sigma) > 0.85
