"""The state that a layer's Python code can reach, apart from its inputs."""
