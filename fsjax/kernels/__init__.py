"""Every form of a computation that depends on the back end. Networks and methods never ask."""
