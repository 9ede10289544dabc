"""Simulated trials, their statistics and the report."""
