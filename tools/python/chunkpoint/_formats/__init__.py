"""Files that are not Chunkpoint's: reading, importing and writing PyTorch's formats."""
