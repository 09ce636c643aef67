"""A rank's run: `startup` and `preparing` put it together, `trainer` takes its steps, and `step` is one step."""
