"""FBX, COLLADA and 3DS. Each is inspected and corrected here, and then imported by Assimp."""
