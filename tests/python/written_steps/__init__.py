"""Writes the Python of a random step, and compares it with its twin under `tremula.compile`.

`syntax` and `definitions` are the grammar, which `writer` expands and `script` surrounds with
calls. `runner` runs a script twice, `snapshots` compares the runs, `rounding` rules out false
alarms, and `shrinker` cuts a failure down. With `splitting`, the twin is compiled in random parts.
"""
