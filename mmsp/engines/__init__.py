"""How weights, gradients and the optimiser are held across ranks, behind one interface."""
