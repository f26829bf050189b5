"""Amber's chunks: dealing them, reading them and the timetable of updates."""
