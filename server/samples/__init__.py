"""Conversion of dataset records to training samples."""
