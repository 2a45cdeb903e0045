"""Diagnoses a machine, chooses and installs builds for it, and tests its devices."""
