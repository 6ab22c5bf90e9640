"""From a checkpoint's files to parameters on the device."""
