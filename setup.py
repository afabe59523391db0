from setuptools import find_packages, setup

# ait_diffusion/ links to compile/, runtime/ and handlers/, so that exactly one name is installed.
setup(
    packages=find_packages(include=["ait_diffusion*"]),
    package_data={
        "ait_diffusion": ["py.typed", "demo/*.json", "demo/*/*"],
        "ait_diffusion.handlers.http": ["static/*"],
    },
    scripts=["scripts/compile.py"],
)
