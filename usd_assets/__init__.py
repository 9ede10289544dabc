"""USD assets and the built-in objects. `scripts/build_assets.py` writes this folder."""
