"""The pushing task, defined once for the planar engine, Isaac Lab and the exported ONNX graphs.

| To find                                        | Read                                                |
|------------------------------------------------|-----------------------------------------------------|
| the two formulations, as data                  | `presets`, and their hyperparameters in `training`  |
| the rewards, and how to add one                | `rewards`                                           |
| the observations and the action                | `observations`, `contact_observations`, `action`    |
| what a term can read                           | `scene`, `state`                                    |
| how names become lists of terms                | `terms`                                             |
| domain randomisation                           | `sampling`, `environments`                          |
| the task file, and the values that it holds    | `file`; `settings`, `protocol`, `surroundings`      |
| several objects, and their goals               | `objects`, `goals`                                  |
"""
