"""The modules that `warpweld.accelerate` puts in the place of transformers' own."""
