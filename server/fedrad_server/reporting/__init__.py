"""Reports, status and the dashboard, all derived from the files of a run or a comparison."""
