"""The build id of Retinue's workers and replayers."""

from importlib.metadata import version

# Given none, the SDK would hash the bytecode of every module that is loaded, which slows each start.
BUILD_ID = f"retinue-{version('retinue')}"
