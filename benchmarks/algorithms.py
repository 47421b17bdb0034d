"""The algorithms beside each other and the peers, from one start. Writes docs/algorithms.png."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxem
from benchmarks.peers import PEERS, problem
from benchmarks.timing import per_iteration, seconds, table, warm

ROWS = 100_000
LONGEST = 4000  # steps
PICTURE = Path(__file__).parent.parent / "docs" / "algorithms.png"
SPREADS = {"overlapping": 1.0, "separated": 5.0, "separated, from random rows": 5.0}
PLAIN_STEPS = 800
MANY_COMPONENTS = [(8, "full", 2.5), (4, "diag", 6.0), (32, "diag", 0.9)]  # d, structure, spread


class Race:
    """One problem, on which algorithms run from the same start."""

    def __init__(self, x, start):
        (self.model, self.start), self.x = start.for_jaxem(), jnp.asarray(x)

    def run(self, algorithm, steps=None):
        """Exactly so many steps, or to convergence."""
        limits = {"max_steps": LONGEST} if steps is None else {"tol": 0, "max_steps": int(steps)}
        options = {"init": self.start, "key": jax.random.key(0), "history": LONGEST}
        return jaxem.fit(self.model, self.x, algorithm=algorithm, **options, **limits)

    def path(self, result):
        """The log-likelihood at the start and after each step."""
        before = -len(self.x) * np.asarray(result.history, float)[: int(result.num_steps)]
        return np.append(before, result.log_likelihood)

    def steps_to(self, result, goal):
        """The first step of a run to reach the goal; None if it never does."""
        return next((step for step, value in enumerate(self.path(result)) if value >= goal), None)


def to_the_optimum():
    rows, counts = [], []
    for name, spread in SPREADS.items():
        x, start = problem(ROWS, 8, 8, "full", spread=spread)
        if "random" in name:
            start = start._replace(means=x[:8])
        race, ours = Race(x, start), [jaxem.Squarem(), jaxem.QuasiNewton()]
        plain, accelerated = race.run(jaxem.EM(), PLAIN_STEPS), [race.run(algorithm) for algorithm in ours]
        optimum = min(float(result.log_likelihood) for result in accelerated)
        goal = min(optimum - 1, float(plain.log_likelihood))  # if EM falls short, the peers get the benefit
        steps = race.steps_to(plain, goal)
        paces = {peer: per_iteration(make(x, start), budget=0.15, repeats=1) for peer, make in PEERS.items()}
        fastest = min(paces, key=paces.get)
        row = [name, steps, fastest, 1e3 * steps * paces[fastest]]
        for algorithm, result in zip(ours, accelerated, strict=True):
            enough = race.steps_to(result, optimum - 1)
            time = warm(lambda: race.run(algorithm, enough))  # noqa: B023
            row += [1e3 * time, f"{steps * paces[fastest] / time:.1f}x"]
        rows.append(row)
        if name == "overlapping":
            draw(name, race, optimum, race.path(plain), paces)
            sweeps = race.steps_to(race.run(jaxem.Incremental(10), 0.7 * steps + 2), goal)
            counts.append([name, 10, steps, sweeps, sweeps and sweeps / steps])
    title = f"Time to come within 1 nat of the optimum, {ROWS:,} rows, d = 8, k = 8, full (target: 10x)"
    header = ["mixture", "EM steps", "fastest peer", "its ms", "Squarem ms", "speed-up", "QuasiNewton ms", "speed-up"]
    table(title, header, rows)
    print("\nA peer's time is that of one iteration, times the steps of plain EM. Ours is a whole call of `fit`.")
    header = ["mixture", "blocks", "EM passes", "Incremental passes", "ratio"]
    table("Incremental: passes to come within 1 nat (target: at most 0.6 of EM's)", header, counts)


def draw(name, race, optimum, plain, paces):
    """Each of our points is a whole call of `fit`. A peer follows the path of plain EM at its own pace."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()

    def line(times, log_likelihoods, **style):
        axes.loglog(1e3 * np.asarray(times), np.maximum(optimum - np.asarray(log_likelihoods), 0.1), **style)

    accelerated = [jaxem.QuasiNewton(), jaxem.Squarem()]
    variants = [jaxem.Incremental(10), jaxem.Online(2000), jaxem.Annealed(), jaxem.Stochastic(), jaxem.Hard()]
    for algorithm in (*accelerated, jaxem.EM(), *variants):
        race.run(algorithm, 0)
        times, values = [], []
        for steps in np.unique(np.geomspace(1, 128, 8).round()):
            results = []
            times.append(seconds(lambda: results.append(race.run(algorithm, steps)) or results))  # noqa: B023
            values.append(float(results[0].log_likelihood))
            if values[-1] > optimum - 0.1 or (not algorithm.tight and steps > 30):
                break
        line(times, values, marker=".", label=type(algorithm).__name__)
    for (peer, pace), dashes in zip(paces.items(), ["-", "--", "-.", ":"], strict=True):
        line(pace * np.arange(1, len(plain)), plain[1:], color="black", linestyle=dashes, label=peer)
    axes.set(xlabel="time (ms)", ylabel="log-likelihood short of the optimum (nats)", title=f"{ROWS:,} rows, {name}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(PICTURE, dpi=110)


def sparse(most=100):
    def measure():
        for d, structure, spread in MANY_COMPONENTS:
            race, algorithm = Race(*problem(ROWS, d, 512, structure, spread=spread)), jaxem.Sparse(16)
            plain = race.run(jaxem.EM(), most)
            goal = plain.log_likelihood - 1
            steps, enough = race.steps_to(plain, goal), race.steps_to(race.run(algorithm, 8), goal)
            dense = seconds(lambda: race.run(jaxem.EM(), steps))  # noqa: B023
            time = enough and seconds(lambda: race.run(algorithm, enough))  # noqa: B023
            yield f"d = {d}, {structure}", steps, dense, enough, time, time and f"{dense / time:.1f}x"

    title = f"Sparse(16): time to within 1 nat of {most} steps of EM, {ROWS:,} rows, k = 512 (target: 3x)"
    table(title, ["mixture", "EM steps", "EM s", "Sparse steps", "Sparse s", "speed-up"], measure())


if __name__ == "__main__":
    for part in (to_the_optimum, sparse):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
