"""The driver, starts and the search. They know the algorithm and model protocols."""
