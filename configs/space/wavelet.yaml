# Haar bands: an eighth of the positions, with eight channels.
name: wavelet
