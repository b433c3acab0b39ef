"""Encoders and decoders of the stored formats."""
