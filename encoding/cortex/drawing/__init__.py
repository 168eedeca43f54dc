"""From values on a surface to pixels in a figure."""
