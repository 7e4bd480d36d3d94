"""What every step uses: errors, dtypes and small arithmetic."""
