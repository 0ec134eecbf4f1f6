"""Speculative decoding: a Proposer drafts tokens, and SpeculationPolicy decides how many the model verifies."""
