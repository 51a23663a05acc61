"""Inference without MXNet: engines, quantization, classification and OOD detection."""
