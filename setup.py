"""Builds the package from settings.ini, where a list has one item a line."""

from configparser import ConfigParser

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = {name: value.strip().splitlines() for name, value in parser["DEFAULT"].items()}

setup(
    version=settings["version"][0],
    install_requires=settings["requirements"],
    extras_require={
        "sound": settings["sound_requirements"],
        "dev": settings["dev_requirements"] + settings["sound_requirements"],
        "bench": settings["bench_requirements"],
    },
    entry_points={"console_scripts": settings["console_scripts"], "nbdev": ["noisyrep=noisyrep._modidx:d"]},
    packages=[*find_packages(include=["noisyrep*"]), "noisyrep.experiments"],
    package_dir={"noisyrep.experiments": "nbs/experiments"},
    package_data={
        "noisyrep": ["py.typed"],
        "noisyrep.review": ["assets/*"],
        "noisyrep.experiments": ["*.ipynb"],
    },
)
