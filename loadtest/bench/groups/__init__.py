"""One module for each group of targets, named for what it measures. bench.py finds them.

A module's docstring describes the group in --help. Its TARGETS maps target names to generators of TargetResult.
"""
