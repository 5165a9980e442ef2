policy:
  min_patients: 1
