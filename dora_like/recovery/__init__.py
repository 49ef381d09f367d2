"""Getting a job past trouble that is not its own: hangs, broken nodes and too little memory."""
