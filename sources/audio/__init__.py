"""Waveforms from audio files."""
