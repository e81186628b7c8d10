"""Each module here is a section of the report: a docstring, and `measure(bench)`, which yields
results. Adding a file adds a section."""
