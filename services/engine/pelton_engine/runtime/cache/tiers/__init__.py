"""The memory of the tiers below the device, and the threads that copy to and from it."""
