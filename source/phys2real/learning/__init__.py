"""Training with rsl-rl: teacher, students, baseline and export."""
