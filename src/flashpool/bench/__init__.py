"""`flashpool bench`: real models' calls, checked and timed beside torch and the floor."""
