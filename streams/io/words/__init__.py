"""Transcripts, corpora and word vectors."""
