"""The one proposer: a cohort, a machine and a time go in, and an experiment file comes out."""
