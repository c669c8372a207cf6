"""Images, audio and video on the host: from files to what the towers read."""
