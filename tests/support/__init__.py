"""What the tests share: real ranks, small data, and ways to watch and disturb them."""
