"""What every role needs: settings, addresses, calls, stored formats and the compiled core."""
