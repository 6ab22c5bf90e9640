"""The tiers below the device, as the scheduler keeps their ledgers."""
