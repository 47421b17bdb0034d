"""The tuned numbers of the search. `python -m benchmarks.search moves` shows what each move earns."""

import math
from typing import NamedTuple

# Samples. Up to ALL_OBSERVATIONS, the search works on all rows, or on all time steps.
ALL_OBSERVATIONS = 32_768
SAMPLE = 8192
SAMPLE_PER_ROW_NEEDED = 16  # the sample holds this many times the rows that all components need
MOST_LOGITS = 2**25  # components times sampled observations, which bounds the memory

# Effort, for a pass that holds `work` numbers.
CHEAP_WORK = 2**21  # up to here a run takes a few milliseconds
PARALLEL_WORK = 2**27  # from here on a second core saves the last run more time than its code takes to compile
MOST_RUNS, USUAL_RUNS, FEWEST_RUNS = 30, 10, 3
MOST_REPAIRS = 70  # and one for each component
MANY_COMPONENTS = 11  # from here on every start has faults, so repairs and swaps pay better than more starts
FEW_REPAIRS, FEW_REPAIRS_OF_SAMPLE = 12, 3  # failed repairs in a row that end the search, with many components
CONFIRMING_HITS = 3  # starts that must agree for the search to halve its effort
SAME_MAXIMUM = 0.1  # nats between two restarts that count as agreeing
FEW_OBSERVATIONS = 500
RACE_STEPS = 12  # for a run that will be finished later if it wins
RACE_TOLERANCE = 0.3  # nats, on the rows that such a run sees
MARGIN = 0.02  # nats by which a run must beat the best; closer ones have found the same maximum

# Partitions.
SEED_TRIES = 4  # rows tried for each seed of k-means++
WIDE_TRIES = 8  # runs of k-means, where the likelihood cannot tell good partitions from bad
MOST_WHITENED = 64  # columns; beyond them whitening costs p³, and mostly blows up noise
CONFUSION_DECAY = 18  # how fast the cost of merging two like normal clusters falls as their rows get confused
SPARE_CONFUSION = 0.12  # a component is spare if this share of its rows might as well belong to others

# Wide data: a component has fewer rows than its covariance needs.
WIDE_PARAMS = 8  # parameters for each component and column, above which a model counts as having covariances
MANY_COLUMNS = 32  # beyond them a repair mostly makes a component with too few rows, and fresh starts pay better
WIDE_CELLS = 3  # cells of data for each parameter, under which the floor rises
WIDE_FLOOR = 0.1  # the floor for no data at all, as a share of each column's variance

# Soundness.
# A floor below this share of the widest standard deviation in its column is too small to excuse a collapse.
THIN = 1e-4
NARROW = 20  # a component is narrow if its density is this many times the usual
NARROW_ROWS = 24  # more rows than this do not lie close together by chance; a narrow component with fewer needs proof
NARROW_EVIDENCE = 1.5  # the gain that it must bring, in nats for each parameter and each log n

# Swaps.
FEWEST_SWAP_ROWS = 2000
FEWEST_TRIALS = 12  # splits measured side by side
SPLIT_ROUNDS, MERGE_ROUNDS = 14, 3
FIRST_SHRINKAGE, LAST_SHRINKAGE = (
    4.0,
    0.5,
)  # rows of the parent that each half keeps, as a multiple of the rows that it needs
CHANCE_GAIN = 1.5  # nats for each parameter that a needless component can gain by fitting noise
MISSED_BY_REPAIRS = 20  # a cluster that they miss may be worth this many chance gains
PLAIN_PARAMS = 30  # parameters in a component, up to which its overlap predicts the cost of a merge
SWAP_PATIENCE = 4  # failed rounds in a row that end the swaps, while a component is needless
MOST_SWAP_ROUNDS = 10  # and one for every four components

# Pruning a variational fit. `python -m benchmarks.variational` measures these.
PRUNING_STEPS = 4  # between two rounds of merges, unless a pass is cheap
HOPEFUL_LOSS = 4  # times its saving: a trial overstates its loss, since the other components would adapt too
FAILED_MERGES = 2  # that were tried alone, after which the pruning ends
SAMPLE_NOISE = 3  # times its optimism: what a needless component may gain on a sample


class Move(NamedTuple):
    """A way to make a partition.

    Attributes:
        geometry: 0 measures distances on standardised columns, 1 on whitened ones, and 2 in the data's own units.
        spread_out: Seeds are drawn by their distance from the others, as in k-means++, and not uniformly.
        lloyd: Rounds of Lloyd's algorithm after seeding.
        scatter: The percentage of observations that go to a random component.
        peel: At 1, a new component takes the worse explained observations of another; at 2, the very worst of all.
    """

    geometry: int = 0
    spread_out: int = 0
    lloyd: int = 0
    scatter: int = 0
    peel: int = 0


METHODS = {
    "kmeans": Move(spread_out=1, lloyd=5),
    "kmeans++": Move(spread_out=1),
    "random_rows": Move(),
    "random_partition": Move(scatter=100),
}
STARTS = (
    Move(0, 1, 5), Move(2, 1, 5), Move(1, 1, 5), Move(0, 1), Move(scatter=100), Move(1, 1), Move(0), Move(1),
)  # fmt: skip
"""In turn."""
STARTS_FROM_FEW_ROWS = (Move(0, 1, 5), Move(), Move(), Move(scatter=100), Move(), Move(1, 1), Move(), Move())
"""For components that need not be clusters of points, such as regression lines."""
STARTS_IN_MANY_COLUMNS = (Move(2, 1, 10), Move(0, 1, 10), Move(2, 1, 10))
"""For covariances of over `MANY_COLUMNS`. There whitened distances are mostly noise, and so are single rows."""
REPAIRS = (Move(0, 1, 2), Move(peel=1), Move(1, 1, 2), Move(0), Move(0, 1), Move(peel=1), Move(1, 1), Move(0))
REPAIRS_OF_SEQUENCES = (Move(peel=2), Move(0, 1, 2), Move(peel=2), Move(1, 1, 2), Move(peel=1), Move(0), Move(0, 1))
"""No swap looks for a rare state, but it shows in stretches of time that are explained badly."""
REPAIRS_OF_FEW = (
    Move(0, 1, 2), Move(scatter=10), Move(peel=1), Move(scatter=7), Move(1, 1, 2), Move(scatter=25), Move(0),
    Move(scatter=10), Move(1), Move(scatter=12),
)  # fmt: skip
"""On up to `FEW_OBSERVATIONS` rows, a better maximum may differ by only a few of them. Scattering some finds it."""


class Effort(NamedTuple):
    """How hard to search.

    Attributes:
        sample: The number of observations to search on, or None for all.
        patience: How many repairs may fail on end.
        most: The most runs in all.
        race: Runs are cut short, and only the winner is finished.
    """

    sample: int | None
    starts: int
    patience: int
    most: int
    race: bool


def sample_size(n: int, k: int, min_rows: int, sharded: bool) -> int | None:
    """How many units starts are made from; None if the data are small enough to use them all."""
    wanted = max(SAMPLE, SAMPLE_PER_ROW_NEEDED * k * min_rows)
    size = min(2 ** math.ceil(math.log2(wanted)), ALL_OBSERVATIONS, MOST_LOGITS // k)
    size = max(size, SAMPLE_PER_ROW_NEEDED * k)
    return size if sharded or (n > 2 * size and (n > ALL_OBSERVATIONS or n * k > MOST_LOGITS)) else None


def effort(n: int, width: int, k: int, sample: int | None, from_few_rows: bool, many_columns: bool) -> Effort:
    """The effort for this many units, when a pass holds `width` numbers for each."""
    work = (sample or n) * width
    if k == 1:
        return Effort(sample, 1, 0, 1, sample is not None)
    runs = min(max(CHEAP_WORK // work, USUAL_RUNS), MOST_RUNS)
    if work > CHEAP_WORK:
        runs = max(round(USUAL_RUNS * math.sqrt(CHEAP_WORK / work)), FEWEST_RUNS)
    if sample is not None:  # about as much work as the last run on all rows
        runs = min(runs, max(n // (3 * sample), 6))
    starts, patience = (max(runs // 2, 2) if k < MANY_COMPONENTS else 2), 3 * runs // 4 + min(k // 2, runs // 2)
    starts *= 3 if from_few_rows and work <= CHEAP_WORK else 1
    if k >= MANY_COMPONENTS:
        patience = min(patience, FEW_REPAIRS if sample is None else FEW_REPAIRS_OF_SAMPLE)
    if many_columns and k < MANY_COMPONENTS:
        starts, patience = runs + 1, patience // 2
    most = starts + min(MOST_REPAIRS + k, runs * max(k, 8) // 3)
    return Effort(sample, starts, patience, most, sample is not None or work > CHEAP_WORK)


def pruning_effort(usual: Effort) -> Effort:
    """For a variational fit. Its spare components find what other fits need many starts for, and each is pruned."""
    starts, patience = max(usual.starts // 4, 1), min(max(usual.patience // 6, 2), usual.patience)
    return Effort(usual.sample, starts, patience, usual.most, race=True)
