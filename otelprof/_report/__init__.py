"""Loading profiles for the verdict, and showing it as text, JSON or a page."""
