"""The loop, the step, objectives and optimizers, and how a run is set up, compiled and resumed."""
