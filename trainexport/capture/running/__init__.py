"""Running a routine on its objects, traced or eagerly."""
