"""Modules with other libraries' signatures, so that switching to warpweld is one import.

A function here has its original's defaults, layouts and results. An argument that it cannot honour
is an error, and so is a tensor that needs a gradient.
"""
