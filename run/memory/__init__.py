"""Fits an update into the card's memory."""
