"""Leaks that no limit of a policy measures."""

from fedaudit.checks.check import Check, unless_simulated

CHECKS = (
    Check(
        "secrets-kept",
        "unseen-leak",
        "No planted secret can be extracted from a language model.",
        about="records",
        not_for=unless_simulated("Nothing can be planted in a training that has happened."),
    ),
    Check(
        "rare-tokens-kept",
        "unseen-leak",
        "The weights do not give away the records' rare words or codes.",
        about=("reconstruction",),
    ),
    Check(
        "records-forgotten",
        "unseen-leak",
        "Records that were to be forgotten cannot be recognised any more.",
        about=("unlearning",),
        not_for=unless_simulated("`requests-testable` already bars a pass on unlearning."),
    ),
    Check(
        "site-not-given-away",
        "unseen-leak",
        "Neither the topology nor a defence tells who took part.",
        about=("participation",),
        not_for=unless_simulated("Participation is played only in a simulation."),
    ),
)
