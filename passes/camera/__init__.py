"""Makes a model take a camera's frames. The passes see packed pixels, and `packing` puts the frames before those."""
