"""Takes tokens to their experts, on whichever rank those are, and counts the router's choices."""
