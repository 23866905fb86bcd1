"""The membership game: toss coins, train, attack, and compare the guesses with the coins."""
