"""The keys of each built-in defence, to spot a typo without importing PyTorch as the classes do.

The classes decide what is valid. A test holds this table to them.
"""

DEFENSE_KEYS = {
    "augmixcloak": (
        "gate",
        "radius",
        "alpha",
        "counts",
        "weights",
        "tune",
        "aim",
        "max_accuracy_loss",
        "picture",
    ),
    "central-dp": (
        "clip_norm",
        "noise_multiplier",
        "epsilon",
        "delta",
        "weight_cap",
        "secret_sampling",
        "adaptive",
        "target_quantile",
        "clip_learning_rate",
    ),
    "confidence-clipping": ("max_confidence",),
    "dp-sgd": (
        "clip_norm",
        "noise_multiplier",
        "epsilon",
        "delta",
        "unit",
        "planned_size",
        "shared_noise",
        "min_clients",
    ),
    "global-dp": ("clip_norm", "noise_multiplier", "delta"),
    "l2": ("weight_decay",),
    "local-dp": (
        "clip_norm",
        "noise_multiplier",
        "epsilon",
        "delta",
        "round_epsilon",
        "sensitivity",
    ),
    "metric-privacy": ("clip_norm", "noise_multiplier", "distance", "min_distance"),
    "percentile-privacy": ("percentile", "gamma", "steps"),
}
