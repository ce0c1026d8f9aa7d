"""All that exists for speed. Nothing here changes a result, other than by rounding."""
