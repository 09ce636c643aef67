"""Leaves a rank its part of a model that has no weights yet: some heads and columns, or some layers."""
