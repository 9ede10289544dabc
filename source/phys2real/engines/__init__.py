"""The two simulators of the task, behind one interface."""
