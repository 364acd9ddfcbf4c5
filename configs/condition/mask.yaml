# A scan for a given label map.
name: mask
