"""Classification and retrieval metrics, their reports, and calibration of trained models."""
