"""The model that a run trains: how it is built, loaded into an engine, and called on a shard."""
