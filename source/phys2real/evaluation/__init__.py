"""Evaluation in simulation: a grid of experiments, its statistics and its reports.

`planning` turns the options of `eval` into a grid, `grid` runs it, `findings` groups the results, and `reports` writes
them. `robustness`, `suite` and `final_evaluation` each define a grid of their own.

`trials` runs the trials of one object, `scenes` and `arranging` those of several, and `outcomes` judges both.
"""
