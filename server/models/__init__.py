"""Model resolution, download and conversion."""
