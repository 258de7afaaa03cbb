"""`python -m ppc` is the `ppc` command."""

from ppc_launcher import main

main()
