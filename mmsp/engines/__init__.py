"""Holds weights, gradients and the optimiser across ranks, in several ways behind one interface."""
