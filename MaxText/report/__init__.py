"""Views of plain records."""
