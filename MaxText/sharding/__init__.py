"""Meshes, rules, the resolved layout, weight records and their audit."""
