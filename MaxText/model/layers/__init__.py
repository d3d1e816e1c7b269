"""Building blocks. They name logical axes only, and never see the config or a family's name."""
