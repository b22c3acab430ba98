"""`owl run`: a loopback proxy that guards the HTTP payments of one program."""
