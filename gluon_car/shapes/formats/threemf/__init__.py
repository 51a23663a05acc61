"""3MF packages, including the project files of slicers."""
