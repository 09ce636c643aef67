"""From the sizes of a step's samples to its plan. Pure functions, so every rank reaches the same one."""
