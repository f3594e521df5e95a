"""What the commands that use a finished run's model share."""
