"""Mean-field variational Bayes: EM with a distribution over the parameters in place of one value.

| Module | Job |
|---|---|
| `model` | `Variational`, a mixture or an HMM with the parts below in place of its own |
| `conjugate` | A family whose parameters are a posterior, on the kernels and statistics of the plain one |
| `normal`, `regression`, `counts` | The formulas of each such family |
| `mixers` | Posteriors over mixing weights and over a Markov chain |
| `laws` | Gamma and Dirichlet expectations and divergences, and the marginals behind credible intervals |
| `starts` | What the search needs, such as the merges that prune components |
"""
