"""The one loop, and everything around it: data order, shards, logs and launching."""
