"""Shape, text and image queries: shortlisting, Chamfer similarity and diffusion re-ranking."""
