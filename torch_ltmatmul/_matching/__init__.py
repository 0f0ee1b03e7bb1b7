"""Finds what our ops compute in a torch-level FX graph, for `convert` and for `compile_options`.

`activations` and `blocks` match. Where Dynamo gives no graph, `tracing` and `formulas` make one.
"""
