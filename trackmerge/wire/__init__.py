"""How ranks find the hub and talk to it. Nothing that is received is ever unpickled."""
