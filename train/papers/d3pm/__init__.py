"""D3PM's noisy rows, its objective and its samples."""
