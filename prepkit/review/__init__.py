"""Showing what an output holds, or would hold: `inspect`, `preview`, `dropped` and `report`."""
