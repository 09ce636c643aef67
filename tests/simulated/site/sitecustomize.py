import simulated

simulated.install()
