"""XPs from a Hydra config. Of these modules, only `main` can be imported without Hydra."""
