"""Works out what a graph and a job cost in memory, for the memory guard and the estimate."""
