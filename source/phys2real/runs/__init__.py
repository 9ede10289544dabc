"""Trained policies: the run folder (`run`), its records (`info`), and whether it suits a task (`compatibility`)."""
