"""`python -m disco_trl`, which is also how `accelerate launch -m` starts the command line."""

from .cli import main

raise SystemExit(main())
