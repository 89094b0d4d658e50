"""Making a format's Publication atomic and durable, and finishing one that was interrupted."""
