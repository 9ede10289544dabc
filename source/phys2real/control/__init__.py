"""Using a trained run. Nothing here imports torch or Isaac Lab."""
