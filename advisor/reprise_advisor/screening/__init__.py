"""What time limits cost a centre, from its accounting history. JSON keys: add, never rename."""
