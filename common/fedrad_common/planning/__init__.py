"""From pooled measurements of the sites' scans to the settings that training uses."""
