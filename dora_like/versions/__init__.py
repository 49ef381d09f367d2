"""The code, data and packages behind a result: freezing, recording and comparing them."""
