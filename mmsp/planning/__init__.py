"""Makes a step's plan from the sizes of its samples. The functions are pure, so every rank reaches the same plan."""
