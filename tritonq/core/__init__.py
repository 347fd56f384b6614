"""What every part shares: errors, constants, the records that describe a layer, and the reference."""
