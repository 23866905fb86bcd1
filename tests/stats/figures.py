"""Prints the figures of docs/statistics.md. Run as `python -m tests.stats.figures`."""

import numpy as np
from scipy.special import ndtri

from fedaudit.stats.epsilon import epsilon_from_one_run, epsilon_from_trials
from fedaudit.stats.ranking import Ranking
from fedaudit.stats.rates import bounded_mean
from fedaudit.support.seeding import stream
from tests.stats.simulation import Normal, correlated_noise, coverage, delong_width, independent
from tests.stats.test_epsilon import DELTA, audits, gaussian, gaussian_epsilon, randomised_response

SAMPLES = 1000


def auc_coverage(law, side):
    draw = independent(law, side, side)
    return coverage(lambda rng: Ranking(*draw(rng)).auc(), law.auc, SAMPLES)


def tpr_coverage(law, side):
    draw = independent(law, side, side)
    return coverage(lambda rng: Ranking(*draw(rng)).tpr_at(0.01), law.tpr(0.01), SAMPLES)


def width_against_delong(law):
    scores, members, _ = independent(law, 1000, 1000)(stream(0, "width"))
    auc = Ranking(scores, members).auc()
    return (auc.high - auc.low) / delong_width(scores, members)


def clustered_coverage(count, correlation):
    clusters = np.repeat(np.arange(count), 10)

    def estimate(rng):
        successes = correlated_noise(clusters, correlation, rng) < ndtri(0.8)
        return bounded_mean(successes, (0, 1), clusters)

    return coverage(estimate, 0.8, SAMPLES)


def show(name, figures):
    print(f"{name}:", *(f"{figure:.3f}" for figure in figures))


def main():
    laws = [Normal(auc) for auc in (0.5, 0.7, 0.95)]
    for side in (20, 1000):
        show(f"AUC coverage, {side} a side", [auc_coverage(law, side) for law in laws])
    show("AUC width over DeLong's", map(width_against_delong, laws))
    for side in (100, 1000):
        show(f"TPR coverage, {side} a side", [tpr_coverage(law, side) for law in laws])
    narrow = Normal(0.95, member_sd=0.3)
    show("TPR coverage, narrow members", [tpr_coverage(narrow, side) for side in (100, 1000)])
    for correlation in (0.2, 0.7):
        figures = [clustered_coverage(count, correlation) for count in (2, 5, 10, 20)]
        show(f"Mean coverage, 2, 5, 10 and 20 clusters, correlation {correlation}", figures)
    mechanisms = [(randomised_response, 2, 2), (gaussian, 1, gaussian_epsilon(1, DELTA))]
    for mechanism, strength, epsilon in mechanisms:
        medians = [
            np.median(audits(bound, mechanism, strength, 2000, DELTA, count=51))
            for bound in (epsilon_from_trials, epsilon_from_one_run)
        ]
        show(f"ε of {mechanism.__name__}: true, from trials, from one run", [epsilon, *medians])


if __name__ == "__main__":
    main()
