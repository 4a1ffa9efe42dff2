"""Carries calls between roles, directly or over gRPC."""
