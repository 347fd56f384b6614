"""The timers and accuracy measures that the commands, the tuner and the scripts in bench/ share."""
