# A scan of a given class, from the manifest's class column.
name: class
