"""Imported once by the server that ranks are forked from, and by pytest, before peft can import it in its own way."""

from mmsp_models.bitsandbytes import bitsandbytes

bitsandbytes()
