"""The default model, which is whichever of the others suits the job."""
