"""The gRPC shell on the request pipeline."""
