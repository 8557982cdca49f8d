"""`chairlift top`: the batch's seats over time, from the server's figures."""
