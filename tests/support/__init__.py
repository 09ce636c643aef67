"""What the tests share: real ranks, small data, and the reference."""
