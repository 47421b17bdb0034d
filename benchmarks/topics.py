"""A topic model written with `CustomModel.per_row`, beside scikit-learn's online `LatentDirichletAllocation`.

Both read the same stream of documents once. One function scores the topics of both on held-out documents: it infers
each document's proportions from half of its words, and gives the perplexity of the other half.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln
from scipy import sparse
from sklearn.decomposition import LatentDirichletAllocation

import jaxem
from benchmarks.timing import seconds, table

V, K, ALPHA = 5000, 20, 0.1
DOCUMENTS, WORDS, HELD_OUT = 16_384, 100, 500
STRIDE = 1024  # documents between looks at the perplexity
SWEEPS, BATCH = 10, 128
SEEDS = range(3)
MARGINS = (1.2, 1.15, 1.1)  # the targets, as multiples of the true topics' perplexity
# The peer's batch_size, max_doc_update_iter, learning_offset and learning_decay: its defaults, and the best of a sweep.
SETTINGS = [
    (128, 100, 10, 0.7),
    (128, 10, 10, 0.7),
    (128, 5, 10, 0.7),
    (64, 5, 30, 0.7),
    (64, 10, 30, 0.7),
    (256, 5, 10, 0.51),
]


def expect(topics, document):
    words, counts = document
    likelihoods = topics[words]

    def refine(_, gamma):
        shares = jnp.exp(digamma(gamma))
        return ALPHA + shares * ((counts / (likelihoods @ shares)) @ likelihoods)

    gamma = jax.lax.fori_loop(0, SWEEPS, refine, jnp.ones(K))
    log_shares = digamma(gamma) - digamma(gamma.sum())
    joint = likelihoods * jnp.exp(log_shares)
    bound = counts @ jnp.log(joint.sum(1)) + (ALPHA - gamma) @ log_shares
    bound += gammaln(gamma).sum() - gammaln(gamma.sum()) + gammaln(K * ALPHA) - K * gammaln(ALPHA)
    return bound, jnp.zeros((V, K)).at[words].add(joint * (counts / joint.sum(1))[:, None])


def maximize(topics, counts):
    counts += 1e-5
    return counts / counts.sum(0)


MODEL = jaxem.CustomModel.per_row(
    expect, maximize, lambda key, x: maximize(None, 1 + 0.2 * jax.random.uniform(key, (V, K)))
)


def corpus(rng):
    """Documents of varying length from topics that share a Zipf law, as a sparse matrix; and the true topics."""
    zipf = 1 / (np.arange(V) + 10)
    topics = rng.gamma(0.1, size=(K, V)) * zipf
    topics /= topics.sum(1, keepdims=True)
    n = DOCUMENTS + HELD_OUT
    sizes = rng.multinomial(rng.poisson(WORDS, n), rng.dirichlet(np.full(K, ALPHA), n))
    rows = np.concatenate([np.repeat(np.arange(n), size) for size in sizes.T])
    words = np.concatenate([rng.choice(V, size.sum(), p=topic) for size, topic in zip(sizes.T, topics, strict=True)])
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, words)), shape=(n, V)), topics


def padded(matrix, length):
    """Each document's distinct words and their counts, filled up with counts of 0."""
    present = np.arange(length) < np.diff(matrix.indptr)[:, None]
    words, counts = np.zeros(present.shape, np.int32), np.zeros(present.shape, np.float32)
    words[present], counts[present] = matrix.indices, matrix.data
    return words, counts


@jax.jit
def perplexity(topics, words, seen, unseen):
    """Of the unseen counts, for (K, V) topics."""
    likelihoods = (topics / topics.sum(1, keepdims=True)).T[words]

    def refine(_, gamma):
        joint = likelihoods * jnp.exp(digamma(gamma))[:, None]
        return ALPHA + jnp.sum(joint * (seen / joint.sum(2))[..., None], 1)

    gamma = jax.lax.fori_loop(0, 30, refine, jnp.ones((len(words), K)))
    predicted = jnp.sum(likelihoods * (gamma / gamma.sum(1, keepdims=True))[:, None], 2)
    return jnp.exp(-jnp.sum(unseen * jnp.log(predicted)) / unseen.sum())


def peer_path(train, score, setting, seed):
    """(seconds, perplexity) after each stride of one pass."""
    names = "batch_size", "max_doc_update_iter", "learning_offset", "learning_decay"
    options = dict(zip(names, setting, strict=True))
    peer = LatentDirichletAllocation(K, doc_topic_prior=ALPHA, total_samples=DOCUMENTS, random_state=seed, **options)
    spent = 0.0
    for first in range(0, DOCUMENTS, STRIDE):
        spent += seconds(lambda: peer.partial_fit(train[first : first + STRIDE]))  # noqa: B023
        yield spent, score(peer.components_)


def fit(train, length, documents, seed):
    """The topics from so many documents. Converting the sparse rows is part of the work."""
    batches = (jaxem.Data(padded(train[first : first + STRIDE], length)) for first in range(0, documents, STRIDE))
    options = {"key": jax.random.key(seed), "algorithm": jaxem.Online(BATCH), "block_size": STRIDE}
    return jaxem.fit_stream(MODEL, batches, **options).params.block_until_ready()


def own_path(train, score, length, seed):
    """The same, from a whole call for each point."""
    for documents in range(STRIDE, DOCUMENTS + 1, STRIDE):
        start = time.perf_counter()
        topics = fit(train, length, documents, seed)
        yield time.perf_counter() - start, score(topics.T)


def rows():
    rng = np.random.default_rng(0)
    matrix, truth = corpus(rng)
    train, length = matrix[:DOCUMENTS], int(np.diff(matrix.indptr).max())
    words, counts = padded(matrix[DOCUMENTS:], length)
    seen = np.float32(rng.binomial(counts.astype(int), 0.5))

    def score(topics):
        return float(perplexity(jnp.asarray(topics, jnp.float32) + 1e-12, words, seen, counts - seen))

    def median(path, *args):
        return np.median([list(path(train, score, *args, seed)) for seed in SEEDS], axis=0)

    def time_to(path, target):
        return min((float(spent) for spent, reached in path if reached <= target), default=np.inf)

    compiling = seconds(lambda: fit(train, length, STRIDE, 0))
    ours, peers = median(own_path, length), {setting: median(peer_path, setting) for setting in SETTINGS}
    for target in (score(truth) * np.array(MARGINS)).tolist():
        own = time_to(ours, target)
        peer, setting = min((time_to(path, target), setting) for setting, path in peers.items())
        cells = target, own, compiling, peer, setting if peer < np.inf else None, time_to(peers[SETTINGS[0]], target)
        yield (
            *("not reached" if cell == np.inf else cell for cell in cells),
            peer / own if max(own, peer) < np.inf else None,
        )


if __name__ == "__main__":
    table(
        f"Seconds to held-out perplexity: {K} topics, {V:,} words, {WORDS} a document, median of {len(SEEDS)} seeds",
        ["perplexity", "jaxem", "compiling, once", "scikit-learn", "its best setting", "its defaults", "speed-up"],
        rows(),
    )
