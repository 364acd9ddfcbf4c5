"""Write samples and pictures of them."""
