"""Record task costs and compute what the capability library saved."""
