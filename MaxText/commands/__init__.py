"""What each command does, top to bottom. No other package knows which command is running."""
