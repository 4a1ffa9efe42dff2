"""Works out what a graph and a job cost in memory, and how a job is cut up to fit."""
