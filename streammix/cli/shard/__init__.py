"""`streammix shard`. Its options and its printed report are in command.py."""
