class_type: isaaclab.envs.manager_based_rl_env:ManagerBasedRLEnv
sim:
  device: cpu
  dt: 0.02
  gravity: !!python/tuple
  - 0.0
  - 0.0
  - -9.81
  physics_prim_path: /physicsScene
  physics_material:
    func: isaaclab.sim.spawners.materials.physics_materials:spawn_rigid_body_material
    static_friction: 0.5
    dynamic_friction: 0.5
    restitution: 0.0
    density: null
    _usd_applied_schema: null
    _usd_field_exceptions: {}
    _usd_namespace: physics
  use_fabric: true
  render_interval: 2
  enable_scene_query_support: false
  use_newton_actuators: false
  physics:
    class_type: phys2real_tasks.physics:NewtonCpuGraphManager
    launcher_type: null
    deterministic: false
    num_substeps: 1
    collision_decimation: 0
    debug_mode: false
    use_cuda_graph: true
    deterministic_mode: not_guaranteed
    solver_cfg:
      class_type: phys2real_tasks.physics:NewtonCpuGraphManager
      solver_type: mujoco_warp
      njmax: 100
      nconmax: 24
      iterations: 100
      ls_iterations: 50
      solver: newton
      integrator: implicitfast
      use_mujoco_cpu: false
      disable_contacts: false
      disable_sensors: false
      default_actuator_gear: null
      actuator_gears: null
      update_data_interval: 1
      save_to_mjcf: null
      impratio: 1.0
      cone: pyramidal
      ccd_iterations: 35
      enable_multiccd: false
      ls_parallel: false
      use_mujoco_contacts: false
      tolerance: 0.0001
    soft_contact_cfg: null
    collision_cfg: null
    default_shape_cfg:
      margin: 0.0
      gap: 0.002
      ke: 5000.0
      kd: 100.0
      mu: 1.0
    load_visual_shapes: null
    bvh_constructor_geometry: cubql
    bvh_constructor_scene: sah
    bvh_constructor_gaussian: cubql
  create_stage_in_memory: false
  logging_level: WARNING
  save_logs_to_file: true
  log_dir: null
  visualizer_cfgs: []
  default_visualizer_cfg: null
ui_window_class_type: isaaclab.envs.ui.manager_based_rl_env_window:ManagerBasedRLEnvWindow
seed: 42
decimation: 20
scene:
  class_type: isaaclab.scene.interactive_scene:InteractiveScene
  num_envs: 4
  env_spacing: 2.5
  lazy_sensor_update: true
  replicate_physics: true
  filter_collisions: true
  clone_in_fabric: false
  clone_cfg:
    clone_strategy: isaaclab.cloner.cloner_strategies:sequential
    clone_combinations: []
    clone_template: /World/envs/env_{}
    replicate_physics: true
  table:
    class_type: isaaclab.assets.asset:Asset
    cloning_contexts: null
    prim_path: /World/envs/env_[^/]+/Table
    spawn:
      func: isaaclab.sim.spawners.from_files.from_files:spawn_from_usd
      visible: true
      semantic_tags: null
      copy_from_source: true
      spawn_path: /World/envs/env_0/Table
      mass_props: null
      deformable_props: null
      volume_deformable_props: null
      surface_deformable_props: null
      mass_props_create_if_missing: false
      rigid_props: null
      collision_props: null
      activate_contact_sensors: false
      scale: null
      articulation_props: null
      articulation_props_create_if_missing: false
      fix_root_link: null
      fixed_tendons_props: null
      spatial_tendons_props: null
      joint_drive_props: null
      joint_drive_props_create_if_missing: false
      ensure_drives_exist: false
      visual_material_path: material
      visual_material: null
      visual_material_bindings: {}
      physics_material_path: material
      physics_material: null
      usd_path: usd_assets/table.usda
      variants: null
      make_uninstanceable: false
    init_state:
      pos: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      rot: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      - 1.0
    collision_group: 0
    debug_vis: false
    disable_shape_checks: null
  robot:
    class_type: isaaclab.assets.articulation.articulation:Articulation
    cloning_contexts: null
    prim_path: /World/envs/env_[^/]+/Robot
    spawn:
      func: isaaclab.sim.spawners.from_files.from_files:spawn_from_usd
      visible: true
      semantic_tags: null
      copy_from_source: true
      spawn_path: /World/envs/env_0/Robot
      mass_props: null
      deformable_props: null
      volume_deformable_props: null
      surface_deformable_props: null
      mass_props_create_if_missing: false
      rigid_props:
      - func: isaaclab.sim.schemas:apply_namespaced
        linear_damping: null
        angular_damping: null
        max_linear_velocity: null
        max_angular_velocity: null
        max_depenetration_velocity: null
        max_contact_impulse: null
        enable_gyroscopic_forces: null
        retain_accelerations: null
        solver_position_iteration_count: null
        solver_velocity_iteration_count: null
        sleep_threshold: null
        stabilization_threshold: null
        disable_gravity: true
        _usd_applied_schema: PhysxRigidBodyAPI
        _usd_namespace: physxRigidBody
      - func: isaaclab.sim.schemas:apply_namespaced
        gravcomp: 1.0
        _usd_applied_schema: null
        _usd_namespace: mjc
      collision_props: null
      activate_contact_sensors: false
      scale: null
      articulation_props:
      - func: isaaclab.sim.schemas:apply_namespaced
        articulation_enabled: null
        enabled_self_collisions: false
        solver_position_iteration_count: null
        solver_velocity_iteration_count: null
        sleep_threshold: null
        stabilization_threshold: null
        _usd_applied_schema: PhysxArticulationAPI
        _usd_namespace: physxArticulation
      - func: isaaclab.sim.schemas:apply_namespaced
        self_collision_enabled: false
        _usd_applied_schema: NewtonArticulationRootAPI
        _usd_namespace: newton
      articulation_props_create_if_missing: false
      fix_root_link: null
      fixed_tendons_props: null
      spatial_tendons_props: null
      joint_drive_props: null
      joint_drive_props_create_if_missing: false
      ensure_drives_exist: false
      visual_material_path: material
      visual_material: null
      visual_material_bindings: {}
      physics_material_path: material
      physics_material: null
      usd_path: usd_assets/franka_fr3_rod.usda
      variants: null
      make_uninstanceable: false
    init_state:
      pos: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      rot: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      - 1.0
      lin_vel: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      ang_vel: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      joint_pos:
        fr3_joint1: -0.7853981633974483
        fr3_joint2: 0.379436373322729
        fr3_joint3: 0.0
        fr3_joint4: -2.6022598171129254
        fr3_joint5: 0.0
        fr3_joint6: 2.9816961904356543
        fr3_joint7: -0.7853981633974483
      joint_vel:
        .*: 0.0
    collision_group: 0
    debug_vis: false
    disable_shape_checks: null
    articulation_root_prim_path: null
    soft_joint_pos_limit_factor: 1.0
    joint_ordering: null
    body_ordering: null
    actuators:
      arm:
        class_type: isaaclab.actuators.actuator_pd:ImplicitActuator
        joint_names_expr:
        - fr3_joint1
        - fr3_joint2
        - fr3_joint3
        - fr3_joint4
        - fr3_joint5
        - fr3_joint6
        - fr3_joint7
        actuator_effort_limit: null
        actuator_velocity_limit: null
        joint_effort_limit:
          fr3_joint1: 87.0
          fr3_joint2: 87.0
          fr3_joint3: 87.0
          fr3_joint4: 87.0
          fr3_joint5: 12.0
          fr3_joint6: 12.0
          fr3_joint7: 12.0
        joint_velocity_limit:
          fr3_joint1: 2.62
          fr3_joint2: 2.62
          fr3_joint3: 2.62
          fr3_joint4: 2.62
          fr3_joint5: 5.26
          fr3_joint6: 4.18
          fr3_joint7: 5.26
        effort_limit_sim: null
        velocity_limit_sim: null
        stiffness: 4000.0
        damping: 200.0
        armature: 0.1
        friction: null
        dynamic_friction: null
        viscous_friction: null
        effort_limit: null
        velocity_limit: null
    actuator_value_resolution_debug_print: false
  object:
    class_type: isaaclab.assets.rigid_object.rigid_object:RigidObject
    cloning_contexts: null
    prim_path: /World/envs/env_[^/]+/Object
    spawn:
      func: isaaclab.sim.spawners.from_files.from_files:spawn_from_usd
      visible: true
      semantic_tags: null
      copy_from_source: true
      spawn_path: /World/envs/env_0/Object
      mass_props: null
      deformable_props: null
      volume_deformable_props: null
      surface_deformable_props: null
      mass_props_create_if_missing: false
      rigid_props: null
      collision_props: null
      activate_contact_sensors: false
      scale: null
      articulation_props: null
      articulation_props_create_if_missing: false
      fix_root_link: null
      fixed_tendons_props: null
      spatial_tendons_props: null
      joint_drive_props: null
      joint_drive_props_create_if_missing: false
      ensure_drives_exist: false
      visual_material_path: material
      visual_material: null
      visual_material_bindings: {}
      physics_material_path: material
      physics_material: null
      usd_path: usd_assets/tblock/object.usda
      variants:
        colliders: pieces
      make_uninstanceable: false
    init_state:
      pos: !!python/tuple
      - 0.5
      - 0.2
      - 0.0
      rot: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      - 1.0
      lin_vel: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      ang_vel: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
    collision_group: 0
    debug_vis: false
    disable_shape_checks: null
  light:
    class_type: isaaclab.assets.asset:Asset
    cloning_contexts: null
    prim_path: /World/light
    spawn:
      func: isaaclab.sim.spawners.lights.lights:spawn_light
      visible: true
      semantic_tags: null
      copy_from_source: true
      spawn_path: /World/light
      prim_type: DomeLight
      color: !!python/tuple
      - 1.0
      - 1.0
      - 1.0
      enable_color_temperature: false
      color_temperature: 6500.0
      normalize: false
      exposure: 0.0
      intensity: 2000.0
      texture_file: null
      texture_format: automatic
      visible_in_primary_ray: true
    init_state:
      pos: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      rot: !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      - 1.0
    collision_group: 0
    debug_vis: false
    disable_shape_checks: null
recorders:
  dataset_file_handler_class_type: isaaclab.utils.datasets.hdf5_dataset_file_handler:HDF5DatasetFileHandler
  dataset_export_dir_path: logs
  dataset_filename: dataset
  dataset_export_mode: 1
  export_in_record_pre_reset: true
  export_in_close: false
  dataset_compression: true
observations:
  policy:
    concatenate_terms: true
    concatenate_dim: -1
    enable_corruption: false
    history_length: null
    flatten_history_dim: true
    history_order: term
    values:
      func: phys2real_tasks.terms:observation
      params:
        group: policy
      modifiers: null
      noise: null
      clip: null
      scale: null
      delay_min_lag: 0
      delay_max_lag: 0
      delay_hold_prob: 1.0
      history_length: 0
      flatten_history_dim: true
  com:
    concatenate_terms: true
    concatenate_dim: -1
    enable_corruption: false
    history_length: null
    flatten_history_dim: true
    history_order: term
    values:
      func: phys2real_tasks.terms:observation
      params:
        group: com
      modifiers: null
      noise: null
      clip: null
      scale: null
      delay_min_lag: 0
      delay_max_lag: 0
      delay_hold_prob: 1.0
      history_length: 0
      flatten_history_dim: true
  true_com:
    concatenate_terms: true
    concatenate_dim: -1
    enable_corruption: false
    history_length: null
    flatten_history_dim: true
    history_order: term
    values:
      func: phys2real_tasks.terms:observation
      params:
        group: true_com
      modifiers: null
      noise: null
      clip: null
      scale: null
      delay_min_lag: 0
      delay_max_lag: 0
      delay_hold_prob: 1.0
      history_length: 0
      flatten_history_dim: true
  privileged:
    concatenate_terms: true
    concatenate_dim: -1
    enable_corruption: false
    history_length: null
    flatten_history_dim: true
    history_order: term
    values:
      func: phys2real_tasks.terms:observation
      params:
        group: privileged
      modifiers: null
      noise: null
      clip: null
      scale: null
      delay_min_lag: 0
      delay_max_lag: 0
      delay_hold_prob: 1.0
      history_length: 0
      flatten_history_dim: true
  transition:
    concatenate_terms: true
    concatenate_dim: -1
    enable_corruption: false
    history_length: null
    flatten_history_dim: true
    history_order: term
    values:
      func: phys2real_tasks.terms:observation
      params:
        group: transition
      modifiers: null
      noise: null
      clip: null
      scale: null
      delay_min_lag: 0
      delay_max_lag: 0
      delay_hold_prob: 1.0
      history_length: 0
      flatten_history_dim: true
actions:
  rod:
    class_type: phys2real_tasks.actions:RodAction
    asset_name: robot
    debug_vis: false
    clip: null
    controller:
      class_type: isaaclab.controllers.differential_ik:DifferentialIKController
      command_type: pose
      use_relative_mode: false
      ik_method: dls
      ik_params:
        lambda_val: 0.01
      orientation_weight: null
      joint_limit_avoidance_gain: 0.0
      joint_limit_avoidance_margin: 0.3
    drive_lag: 0.05
events:
  mass_properties:
    func: phys2real_tasks.terms:set_mass_properties
    params: {}
    mode: reset
    interval_range_s: null
    is_global_time: false
    resample_interval_on_reset: true
    min_step_count_between_reset: 0
  friction:
    func: phys2real_tasks.friction:NewtonFriction
    params: {}
    mode: reset
    interval_range_s: null
    is_global_time: false
    resample_interval_on_reset: true
    min_step_count_between_reset: 0
  bodies:
    func: phys2real_tasks.terms:place_bodies
    params: {}
    mode: reset
    interval_range_s: null
    is_global_time: false
    resample_interval_on_reset: true
    min_step_count_between_reset: 0
rerender_on_reset: false
num_rerenders_on_reset: 0
wait_for_textures: true
xr: null
teleop_devices:
  devices: {}
isaac_teleop: null
export_io_descriptors: false
log_dir: logs/rsl_rl/phys2real_tblock_teacher/2026-12-26_12-00-07
video_recorders: []
viewer:
  eye: !!python/tuple
  - 7.5
  - 7.5
  - 7.5
  lookat: !!python/tuple
  - 0.0
  - 0.0
  - 0.0
  cam_prim_path: /OmniverseKit_Persp
  resolution: !!python/tuple
  - 1280
  - 720
  origin_type: world
  env_index: 0
  asset_name: null
  body_name: null
is_finite_horizon: false
compute_final_obs: false
episode_length_s: 23.8
rewards:
  progress:
    func: phys2real_tasks.terms:reward
    params:
      name: progress
    weight: 1.0
  at_goal:
    func: phys2real_tasks.terms:reward
    params:
      name: at_goal
    weight: 1.0
  stay_close:
    func: phys2real_tasks.terms:reward
    params:
      name: stay_close
    weight: 1.0
  keep_room:
    func: phys2real_tasks.terms:reward
    params:
      name: keep_room
    weight: 1.0
terminations:
  time_out:
    func: isaaclab.envs.mdp.terminations:time_out
    params: {}
    time_out: true
  object_lost:
    func: phys2real_tasks.terms:object_lost
    params: {}
    time_out: false
curriculum: null
commands: null
object: tblock
task:
  rate: 2.5
  max_step: 0.04
  window: 24
  workspace:
    inner: 0.28
    outer: 0.78
    half_angle: 1.2217304763960306
  goal_margin: 0.12
  randomisation:
    mass_scale: !!python/tuple
    - 0.8
    - 1.2
    table_friction: !!python/tuple
    - 0.3
    - 0.7
    rod_friction: !!python/tuple
    - 0.2
    - 0.8
    support_scale: !!python/tuple
    - 0.7
    - 1.4
    position_noise: !!python/tuple
    - 0.0
    - 0.001
    yaw_noise: !!python/tuple
    - 0.0
    - 0.010471975511965976
    pose_latency: !!python/tuple
    - 0.0
    - 0.04
    command_latency: !!python/tuple
    - 0.0
    - 0.05
    tracking_lag: !!python/tuple
    - 0.01
    - 0.07
    offset: !!python/tuple
    - !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      - 0.0
      - 0.0
    - !!python/tuple
      - 0.0
      - 0.0
      - 0.0
      - 0.0
      - 0.0
  correction: !!python/tuple
  - 0.0
  - 0.0
  - 0.0
  - 0.0
  - 0.0
  focus:
    com: !!python/tuple []
    situations: !!python/tuple []
com_noise: 0.0
episode_steps: 0
