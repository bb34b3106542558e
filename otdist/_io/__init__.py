"""The file formats: safetensors and NumPy archives of tensors and metadata."""
