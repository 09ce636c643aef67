"""Images and videos: which frames the model sees, at what size, and their pixels."""
