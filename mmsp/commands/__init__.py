"""What each command does. This is the only code that sees a whole config."""
