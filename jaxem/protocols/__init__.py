"""What a family, a gate, a model and an algorithm must provide. A contributor reads these first.

Start with `family`, `model` and `algorithm`. They use these terms, which docs/glossary.md explains at more length:

    F          The free energy that EM lowers. After an E-step, the negative log-likelihood per unit weight.
    q          The distribution over the hidden variable; in a mixture, the responsibilities.
    n, d, k    The numbers of rows, columns and components.
    tile       A slice of t rows, transposed so that the rows are on the last axis.
    pass       One reading of all the tiles.
    anchor     The parameters on which statistics are centred, always passed as `about`.
    leaves     The unconstrained arrays that parameters store. Values are the constrained ones that people read.
    shares     Each component's fraction of the total weight: Σ q / Σ weights.
    floor      A lower bound on a component's variance.
    driver     The loop in `jaxem.fitting.driver`, which steps an algorithm and decides when to stop.
    search     The many runs from different starts that `fit` makes by default.
"""
