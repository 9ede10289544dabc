"""Plans a deployment: its connection, its objects and its trials. It makes every check that needs no arm."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from phys2real.control.arranging.sequencer import Sequencer
from phys2real.control.registry import require_method
from phys2real.control.scenarios import RANDOM_SCENARIO, Scenario, choose_scenarios
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.terminal import at_terminal
from phys2real.estimation.prior import read_prior
from phys2real.hardware.connecting import UNSEEN_NAME
from phys2real.hardware.connection_plan import STAND_IN, ConnectionPlan, ObjectModel, Workcell, in_cell, plan_connection
from phys2real.hardware.deployment_options import DeploymentOptions
from phys2real.hardware.records import Deployment
from phys2real.hardware.simulated_cell.setups import TrialSetup, standard_setup, table_setup
from phys2real.hardware.standard_trial import trial_controller
from phys2real.objects.model import PushObject, find_object, load_object, same_outline
from phys2real.runs.objects import open_objects
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import Goal


@dataclass(frozen=True)
class DeploymentPlan:
    """A deployment that has passed every check that needs no connection to the arm."""

    options: DeploymentOptions
    connection: ConnectionPlan
    setups: list[TrialSetup]
    """How the simulated cell is set up for each trial. Empty for a real arm."""
    goals: Mapping[str, Goal] = field(default_factory=dict)
    """The goals of the task's [[objects]], by name. Empty for a deployment of one object."""
    on_table: PushObject | None = None
    """The one object that really lies on the table. In a rehearsal it may be another than the controller is given."""

    @property
    def is_unknown(self) -> bool:
        """Whether the depth camera has yet to measure the object."""
        return not self.connection.models


def plan_deployment(options: DeploymentOptions) -> DeploymentPlan:
    """Open the run, the cell and the calibration, and refuse with `InputError` whatever cannot work together."""
    workcell = Workcell.open(options)
    runs = open_objects(workcell.run, options.object)
    is_unknown = workcell.cell.has_depth_camera and not (runs or options.object) and workcell.run.info.takes_any_object
    options.check_against_cell(workcell.is_simulated, workcell.cell.has_depth_camera, is_unknown)
    if options.trials > 1 and not (workcell.is_simulated or options.dry_run or at_terminal()):
        raise InputError("Each trial on an arm is armed by hand. Run this at a terminal, or leave out --trials.")
    plan = _plan_several(options, workcell, runs) if runs else _plan_one(options, workcell, is_unknown)
    if options.keep_learning and not require_method(workcell.method, workcell.run).accumulates:
        raise InputError(
            f"--keep-learning needs the method 'filter' or 'probe'. {workcell.method!r} would count a belief twice."
        )
    return replace(plan, setups=[replace(setup, fault=options.fault) for setup in plan.setups])


def of_object(deployment: Deployment, model: ObjectModel) -> Deployment:
    """The deployment's settings, with those of its only object."""
    obj = model.run.obj
    described = {"object": obj.name, "outline": obj.stored_outline, "goal_yaw": model.run.settings.goal_yaw}
    return deployment.model_copy(update=described | {"prior": model.prior, "prior_source": model.prior_source})


def _plan_several(options: DeploymentOptions, workcell: Workcell, runs: Mapping[str, ConfiguredRun]) -> DeploymentPlan:
    options.check_against_listed_objects()
    protocol = workcell.run.protocol
    listed = {each.name: each for each in protocol.objects}
    priors = {name: Path(each.prior) for name, each in listed.items() if each.prior}
    models = {name: workcell.known_object(run, priors.get(name)) for name, run in runs.items()}
    goals = protocol.object_goals
    for name in goals:
        if models[name].refusal:
            raise InputError(models[name].refusal)
    folders = {name: run.object_folder for name, run in runs.items()}
    twins = [name for name, run in runs.items() if sum(same_outline(run.obj, each.obj) for each in runs.values()) > 1]
    points = {name: (listed[name].start[0], listed[name].start[1]) for name in twins}
    connection = plan_connection(workcell, models, folders, points)
    deployment = connection.deployment.model_copy(update={"keep_learning": options.keep_learning})
    placed = {name: in_cell(models[name].run, deployment.cell) for name in goals}
    Sequencer(placed, {name: models[name].prior for name in goals}, deployment.method).reset(goals)  # it checks them
    objects = {name: load_object(folder) for name, folder in folders.items()}
    setups = [
        table_setup(deployment.cell, objects, protocol.object_starts(index), options.seed, connection.flaws, index + 1)
        for index in range(options.trials * workcell.is_simulated)
    ]
    return DeploymentPlan(options, replace(connection, deployment=deployment), setups, goals)


def _plan_one(options: DeploymentOptions, workcell: Workcell, is_unknown: bool) -> DeploymentPlan:
    # Until the camera has seen an unknown object, a stand-in lets all else be checked before anything starts.
    run = workcell.run.with_object(STAND_IN if is_unknown else options.object)
    scenario = _scenario(options, workcell, run)
    if is_unknown:
        name, model = UNSEEN_NAME, ObjectModel(run, scenario.prior, scenario.prior_source)
    else:
        name, model = run.obj.name, workcell.with_mesh(run, scenario.prior, scenario.prior_source)
    if model.refusal:
        raise InputError(model.refusal)

    folder = run.object_folder if options.on_table is None else find_object(options.on_table)
    on_table = (run.pushed or run.obj) if options.on_table is None else load_object(folder)
    is_known = not is_unknown and same_outline(on_table, run.obj)
    com = scenario.com if is_known else choose_scenarios(on_table)[0].com
    if options.keep_learning and workcell.is_simulated and com is None:
        raise InputError("This simulated object has another centre of mass in each trial. Leave --keep-learning out.")

    connection = plan_connection(workcell, {} if is_unknown else {name: model}, {name: folder}, {name: options.point})
    goal, *then = run.task.trial_goals if options.goal is None else (options.goal,)
    settings = {"goal": goal, "then": tuple(then), "keep_learning": options.keep_learning}
    deployment = of_object(connection.deployment, model).model_copy(update=settings)
    trial_controller(model, deployment)  # it refuses goals that are out of reach
    cell, flaws = deployment.cell, connection.flaws
    setups = [
        standard_setup(cell, on_table, run.task.trial_start(index), com, index + 1, options.seed, flaws)
        for index in range(options.trials * workcell.is_simulated)
    ]
    return DeploymentPlan(options, replace(connection, deployment=deployment), setups, on_table=on_table)


def _scenario(options: DeploymentOptions, workcell: Workcell, run: ConfiguredRun) -> Scenario:
    """The object's true centre of mass, if that is known, and the prior that the method starts from.

    A real object's loading is unknown, so it gets a scenario's prior only if that is asked for.
    """
    prior = options.prior
    names = [options.scenario] if options.scenario is not None else [] if workcell.is_simulated else [RANDOM_SCENARIO]
    if isinstance(prior, Path):
        return choose_scenarios(run.obj, names, read_prior(prior, run.obj), prior.name)[0]
    scenario = choose_scenarios(run.obj, names, prior, "the calling program")[0]
    if require_method(workcell.method, run).prior != "truth" or prior is not None:
        return scenario
    if scenario.com is None:
        raise InputError(f"The method {workcell.method!r} needs the true centre of mass. Give it as --prior's mean.")
    truth = Belief(scenario.com, scenario.prior.sigma)
    return replace(scenario, prior=truth, prior_source=f"the truth of {scenario.name}")
