"""Streaming encoding and decoding models for fMRI and electrophysiology."""
