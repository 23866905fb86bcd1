"""The sum of the units' clipped gradients, with each record's gradient independent of the rest."""
