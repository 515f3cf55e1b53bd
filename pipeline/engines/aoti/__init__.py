"""AOTInductor: one compiled program for each kind of layer, with the weights and the cache as its inputs."""
