"""Training in chunks, as Amber does: the data, the timetable of updates and the model saved after each chunk."""
