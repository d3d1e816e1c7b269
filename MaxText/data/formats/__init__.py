"""From a file of any format to its records and documents."""
