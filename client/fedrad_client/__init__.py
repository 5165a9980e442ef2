"""All that touches patient data. It runs at the hospital."""
