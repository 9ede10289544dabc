import numpy as np
import pytest

from phys2real import Belief, Beliefs, Controller, InputError
from phys2real.control.batch import BatchController
from phys2real.core.belief import CONTRADICTION
from phys2real.core.episode import Episode
from phys2real.estimation.filter import ONLINE_BUDGET, ComFilter, ComMixture, ComPosterior
from phys2real.estimation.prior import read_prior
from phys2real.estimation.push_model import PushModel
from phys2real.estimation.pushes import Pushes, PushSegments, cut_into_pushes
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.kernel import push_arrays
from phys2real.task.file import TaskFile

TRIALS = 24
TRUTH = np.array([0.0, 0.061])
GOAL = TaskFile().trial_goal
WRONG = Belief((0, -0.019), (0.005, 0.01))
RIGHT = Belief((0, 0.055), (0.005, 0.01))
WIDE = Belief((0, 0), (0.05, 0.05))


@pytest.fixture(scope="module")
def run():
    return ConfiguredRun.open("tblock")


@pytest.fixture(scope="module")
def trials(simulate):
    """True poses and rods (trials, steps, ...) of the scenario `top`."""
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


def test_a_posteriors_density_has_the_moments_of_its_summary(run):
    random = np.random.default_rng(0)
    roots = random.normal(0, 0.004, (5, 2, 2))
    learned = ComMixture(
        random.normal(size=5), random.normal((0, 0.03), 0.008, (5, 2)), roots @ roots.mT + 4e-6 * np.eye(2)
    )
    posterior = ComPosterior.of(PushModel(run.obj, 0.01), learned, Belief((0, 0.02), (0.01, 0.01)))
    points = np.stack(np.meshgrid(*[np.arange(-0.1, 0.1, 0.001)] * 2), axis=-1).reshape(-1, 2)
    mass, (mean, sigma, _) = posterior.density(points) * 1e-6, posterior.summary()
    assert mass.sum() == pytest.approx(1, abs=0.01)
    assert mass @ points == pytest.approx(mean, abs=2e-4)
    assert np.sqrt(mass @ (points - mean) ** 2) == pytest.approx(sigma, rel=0.03)


def test_pushes_that_are_no_longer_kept_still_count(run, trials):
    poses, rods = tracked(trials[0][:1]), trials[1][:1]
    episodes = (Episode(0.4 * np.arange(len(pose)), pose, rod) for pose, rod in zip(poses, rods, strict=True))
    pushes = Pushes.of(PushSegments.joined(map(cut_into_pushes, episodes)), run.obj, 0.01)
    pushes = pushes.rows(pushes.is_informative)

    def after(rows, kept):
        found = ComFilter(PushModel(run.obj, 0.01), WIDE, ONLINE_BUDGET._replace(window=kept))
        for row in rows:
            found.update(pushes.rows([row]))
        return np.array(found.belief.mean), np.linalg.norm(found.belief.sigma)

    everything = range(len(pushes))
    (mean, sigma), (forgetful_mean, forgetful_sigma) = after(everything, 99), after(everything, 4)
    assert np.linalg.norm(forgetful_mean - mean) < 2 * sigma
    assert forgetful_sigma < 1.5 * sigma < after(everything[-4:], 99)[1]


def halves(run, trials):
    """The poses at each step of rods that go straight, and halfway to the next."""
    poses, rods = trials
    mechanics = Mechanics(*(np.array([value] * TRIALS) for value in (TRUTH, 0.075, ELLIPSOID, 0.5, 0.0)))
    t = np.arange(0, rods.shape[1] - 0.9, 0.5)
    path = (rods[:, np.floor(t).astype(int)] + rods[:, np.ceil(t).astype(int)]) / 2
    return push_arrays(np.array(run.obj.outline), np.array([0.01]), path, poses[:, 0], mechanics, len(t) - 1)


def test_poses_that_come_200_ms_late_cost_little(run, trials):
    seen = np.concatenate([trials[0][:, :1], halves(run, trials)[:, ::2]], axis=1)
    found = replay(run, tracked(seen), trials[1], WIDE)
    errors = found.mean - TRUTH
    assert np.median(np.linalg.norm(errors, axis=1)) < 0.015 and np.mean(np.abs(errors) < 1.645 * found.sigma) > 0.8


def test_a_curved_path_between_steps_is_used_in_any_order(run):
    """The rod bows by 12 mm in each step, which only `between` shows."""
    t = np.linspace(0, 10, 101)
    path = np.column_stack([0.45 + 0.035 * t, 0.02 + 0.012 * np.abs(np.sin(np.pi * t)) - 0.008 * t])
    mechanics = Mechanics(*(np.array([value]) for value in (TRUTH, 0.075, ELLIPSOID, 0.5, 0.0)))
    start = np.array([[0.5, 0.0, 0.0]])
    poses = np.vstack(
        [start, *push_arrays(np.array(run.obj.outline), np.array([0.01]), path[None], start, mechanics, 100)]
    )

    def belief(arrange):
        controller = Controller(run, WIDE)
        controller.reset(GOAL)
        for now in range(0, 101, 10):
            history = np.column_stack([0.4 * (t[now] - t), poses, path])[: now + 1]
            controller.step(poses[now], path[now], arrange(history))
        return controller.belief

    dense = belief(lambda rows: rows[-10:])
    assert belief(lambda rows: rows[::-1].tolist()) == dense  # older rows are left out
    assert belief(lambda rows: []) == (sparse := belief(lambda rows: None))
    assert np.linalg.norm(dense.sigma) < np.linalg.norm(sparse.sigma)
    assert (np.abs(dense.mean - TRUTH) < 2 * np.array(dense.sigma)).all()


@pytest.mark.parametrize(
    ("between", "message"),
    [
        ("soon", "not an array of numbers"),
        ([[0.1, 0.5, 0.0, 0.0, 0.4]], "has the shape"),
        (np.full((10_001, 6), 0.1), "at most 10000"),
        ([[0.1, 0.5, 0.0, 0.0, np.nan, 0.0]], "no number"),
        ([[0.1, np.inf, 0.0, 0.0, 0.4, 0.0]], "no number"),
        ([[0.1, 500.0, 0.0, 0.0, 400.0, 0.0]], "Give metres"),
        ([[20.0, 0.5, 0.0, 0.0, 0.4, 0.0]], "20 s old"),
        ([[-0.1, 0.5, 0.0, 0.0, 0.4, 0.0]], "-0.1 s old"),
    ],
)
def test_rows_between_steps_that_make_no_sense_are_refused(run, between, message):
    controller = Controller(run, WIDE)
    controller.reset(GOAL)
    with pytest.raises(InputError, match=message):
        controller.step((0.5, 0.0, 0.0), (0.4, 0.0), between)


@pytest.mark.parametrize("sigma", [(1e-9, 1e-9), (1e-7, 100.0), (0.05, 0.05)])
@pytest.mark.parametrize("method", ["filter", "probe"])
def test_poses_that_no_physics_explains_leave_a_finite_belief(run, method, sigma):
    random = np.random.default_rng(0)
    controller = Controller(run, Belief((0.09, -0.09), sigma), method)  # beside the stem, and off the support
    controller.reset(GOAL)
    for _ in range(24):
        pose = random.normal((0.5, 0.0, 0.0), (0.03, 0.03, 3.0))
        between = np.column_stack([random.uniform(0, 0.4, 3), random.normal(0.5, 0.3, (3, 5))])
        controller.step(pose, random.normal((0.5, 0.0), 0.04), between)
    assert np.abs(controller.belief.mean).max() < 0.3 and controller.belief != controller.prior
