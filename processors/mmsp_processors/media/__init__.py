"""Chooses the frames and the size of images and videos, and decodes their pixels."""
