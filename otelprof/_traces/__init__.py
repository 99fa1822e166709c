"""Pure functions from a timeline to spans: split into steps, nest, link, fold, assign ids."""
