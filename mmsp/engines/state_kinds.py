"""Names the kinds of tensors that an engine keeps for each weight, as checkpoints store them."""

WEIGHTS = ("weights",)
MOMENTS = ("exp_avg", "exp_avg_sq")
MOMENTS_IN_8_BITS = ("state1", "state2", "absmax1", "absmax2")  # A small tensor's are fp32, and have no scales.
