# A scan and its label map together.
name: joint
