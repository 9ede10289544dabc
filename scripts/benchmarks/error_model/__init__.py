"""The parts of `fit_error_model.py`."""
