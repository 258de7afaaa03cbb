"""What all the other packages stand on: errors, sizes, values and layers."""
