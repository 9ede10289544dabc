"""Seeing the arm push: in a browser, live or replayed, and in videos."""
