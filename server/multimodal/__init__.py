"""Media decoding and placeholder layouts."""
