"""Finds what our ops compute in a torch-level FX graph, for `convert` and for `compile_options`."""
