"""Names inside a model that the exporter writes and the runner looks for."""

COMMIT = "new state"  # in place of a layer's name, for each If that gives the new state
IN_PLACE = "trainexport.in_place"  # the metadata that lists the outputs which may overwrite their inputs
