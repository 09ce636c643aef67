"""From dataset files of any format to conversations."""
