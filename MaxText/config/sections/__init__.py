"""Every key that works, by section: its type and its one description. Defaults stand in configs/base.yml."""
