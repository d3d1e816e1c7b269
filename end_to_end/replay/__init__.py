"""The parts of replay_commands.py."""
