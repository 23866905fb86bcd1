"""Where rounds and references come from: a simulation, a recording or a finished model."""
