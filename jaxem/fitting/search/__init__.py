"""Finding a good maximum: starts, repairs of the best fit, and measured swaps on all rows.

The search is ordinary code over a few compiled pieces. A plain call steers them from Python, and so compiles only
those that it runs; under `jit` or `vmap` the same source traces into one program.

| Module | Job |
|---|---|
| `settings` | Every tuned number |
| `problem` | What all runs of one fit share, and the making and judging of one run |
| `partitions` | Partitions of the rows, from which runs start |
| `soundness` | Telling sound maxima from spurious ones |
| `explore` | The order of starts and repairs |
| `pruning` | Merging the components that a variational fit does not need |
| `swaps` | Measuring splits and merges on all rows |
"""
