"""Surface comparison. `compare` is the entry point, and `geometry.tolerances` has the thresholds.

`AlignmentSearch` proposes transforms and owns all mutable state. `MatchVerifier` evaluates one
transform at a time, with the rules in `tessellation_tolerance` and `edit_detection`.
"""
