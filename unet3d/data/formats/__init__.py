"""The file formats that volumes are read from. `volumes.read_volume` opens any of them."""
