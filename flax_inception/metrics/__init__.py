"""FID and its relatives: scores of generated images, from the 2015 Inception network."""
