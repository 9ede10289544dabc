"""Tidying a table of several objects."""
