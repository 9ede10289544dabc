"""Gathers the three source roots into one distribution. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages("source"), *find_packages("tasks"), "phys2real_assets"],
    package_dir={
        "phys2real": "source/phys2real",
        "phys2real_tasks": "tasks/phys2real_tasks",
        "phys2real_assets": "usd_assets",
    },
    package_data={
        "phys2real": ["py.typed", "**/*.jinja", "**/*.js", "**/*.toml", "shipped_runs/**/*"],
        "phys2real_tasks": ["agents/*.yaml", "mdp/*.pyi"],
        "phys2real_assets": ["*.usda", "*.stl", "*/*.json", "*/*.usda", "*/*.stl", "*/*.png", "fr3/*", "letters/**/*"],
    },
    include_package_data=False,
)
