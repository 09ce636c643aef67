"""A rank's run: `startup` puts its parts together, `trainer` takes its steps in order, and `step` is one step."""
