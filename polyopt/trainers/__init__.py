"""What training libraries save beside a framework's own files."""
