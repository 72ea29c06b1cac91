"""What the text of a cell means, as Slurm wrote it or as a spreadsheet rewrote it."""
