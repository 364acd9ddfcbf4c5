"""From one case's files to checked, cached volumes on the model's grid."""
