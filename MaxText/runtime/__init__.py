"""The devices and processes that a command runs on."""
