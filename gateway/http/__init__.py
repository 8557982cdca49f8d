"""The HTTP shell on the request pipeline."""
